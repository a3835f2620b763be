// Preloaded into a server, this replaces its clock with one that only a computed graph moves, by about what that would
// take on a card. The drafter then learns the same costs in every run, however busy the machine is.

#include "ggml-backend.h"

#include <dlfcn.h>

#include <atomic>

namespace {

constexpr int64_t PASS_US     = 55'000;
constexpr int64_t TOKEN_US    = 1'500;
constexpr int64_t MTP_CALL_US = 3'000;

// The tiny model's graph has over 200 nodes, and that of its MTP layer under 100.
constexpr int MOST_MTP_NODES = 120;

std::atomic<int64_t> now_us{ 1'000'000 };

}  // namespace

int64_t ggml_time_us() {
    return now_us;
}

ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched, ggml_cgraph * graph) {
    const int64_t n_outputs = ggml_graph_node(graph, -1)->ne[1];

    now_us +=
        ggml_graph_n_nodes(graph) > MOST_MTP_NODES ? PASS_US + TOKEN_US * n_outputs : MTP_CALL_US * (n_outputs > 0);
    return ((decltype(&ggml_backend_sched_graph_compute_async)) dlsym(RTLD_NEXT, __func__))(sched, graph);
}
