#pragma once

#include "llama-graph.h"
#include "llama-memory-recurrent.h"
#include "llama-memory-replay.h"

#include <algorithm>
#include <map>

// What a graph adds for llama_memory_replay. A ubatch that is logged always replays, if only blank tokens, because that
// also keeps the state that it starts from. Other ubatches may skip the nodes, but every graph has them, and the reserved
// one at their largest.
class llm_graph_input_rs_replay : public llm_graph_input_i {
  public:
    // null if the memory keeps snapshots
    static llm_graph_input_rs_replay * of(const llm_graph_context &              graph,
                                          const llama_memory_recurrent_context * mctx) {
        if (mctx->get_replay() == nullptr) {
            return nullptr;
        }
        for (const auto & inp : graph.res->inputs) {
            if (auto * found = dynamic_cast<llm_graph_input_rs_replay *>(inp.get())) {
                return found;
            }
        }
        return (llm_graph_input_rs_replay *) graph.res->add_input(
            std::make_unique<llm_graph_input_rs_replay>(graph, mctx));
    }

    llm_graph_input_rs_replay(const llm_graph_context & graph, const llama_memory_recurrent_context * mctx) :
        replay(*mctx->get_replay()),
        first_older(mctx->get_size() + mctx->get_head()),
        is_logged(replay.is_logged(graph.ubatch.n_seq_tokens)),
        n_tokens(mctx->is_worst_case() ? graph.cparams.n_rs_seq : n_fitting(graph.ubatch)),
        reading(graph.ctx0, std::max(n_tokens, 1u), graph.ubatch.n_seqs),
        state_rows(ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, mctx->get_n_rs())),
        log_rows(ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, graph.ubatch.n_tokens)) {
        ggml_set_input(state_rows);
        ggml_set_input(log_rows);
    }

    void set_input(const llama_ubatch * ubatch) override {
        GGML_ASSERT(ggml_backend_buffer_is_host(state_rows->buffer) && ggml_backend_buffer_is_host(log_rows->buffer));

        for (int64_t i = 0; i < state_rows->ne[0]; ++i) {
            ((int32_t *) state_rows->data)[i] = replay.state_row(i);
        }
        for (uint32_t i = 0; is_logged && i < ubatch->n_tokens; ++i) {
            ((int32_t *) log_rows->data)[i] = replay.log_row(i / ubatch->n_seq_tokens, i % ubatch->n_seq_tokens);
        }
        replay.set_input(reading, replay.get_spans());
    }

    // The input of the states has checked the cells. A few needless replays cost less than building a graph.
    bool can_reuse(const llm_graph_params & params) override {
        const uint32_t n = n_fitting(params.ubatch);

        return n == n_tokens || (n < n_tokens && ++n_needless <= MAX_NEEDLESS);
    }

    // the rows to gather from a tensor of the memory, given those that snapshots would need
    ggml_tensor * rows_of(const ggml_tensor * s, ggml_tensor * snapshot_rows) const {
        return replay.is_states(s) ? state_rows : snapshot_rows;
    }

    // The order of the convolution's snapshots is a constant, which takes three kernels. Computing it once for each
    // device, and not for each layer, makes up for half of those that the replay adds.
    ggml_tensor * once_beside(const ggml_tensor * s, ggml_tensor * slot_order) {
        return slot_orders.emplace(s->buffer, slot_order).first->second;
    }

    // returns the states that the ubatch starts from
    ggml_tensor * build_replay(const llm_graph_context & graph, int32_t il, ggml_tensor * s) {
        ggml_tensor * stored = replay.build_replay(graph.ctx0, il, s, reading, first_older);
        add(graph, s, stored, n_tokens > 0);

        // read through the copy's destination, since a split by tensor cannot find the heads in the copy itself
        ggml_tensor * older = ggml_reshape_4d(graph.ctx0, stored->src[1], s->ne[0], s->ne[1], s->ne[2], s->ne[3]);
        ggml_build_forward_expand(graph.gf, older);

        last_use = ggml_cpy(graph.ctx0, s, stored->src[1]);

        return n_tokens > 0 ? older : s;
    }

    // after the recurrence, so that nothing comes between the nodes that back ends fuse
    void build_log(const llm_graph_context & graph,
                   int32_t                   il,
                   ggml_tensor *             k,
                   ggml_tensor *             v,
                   ggml_tensor *             g,
                   ggml_tensor *             beta) const {
        for (ggml_tensor * write : replay.build_log(graph.ctx0, il, k, v, g, beta, log_rows)) {
            add(graph, k, write, is_logged);
        }
        add(graph, k, last_use, false);
    }

  private:
    static constexpr int MAX_NEEDLESS = 4;

    const llama_memory_replay & replay;

    const uint32_t first_older;  // the row of the first cell's older state

    const bool is_logged;

    const uint32_t n_tokens;  // to replay for each sequence; 0 skips the replay

    int n_needless = 0;

    // Never computed. All graphs share one plan of their memory, in which the gathered states must outlast the recurrence.
    ggml_tensor * last_use = nullptr;

    const llama_memory_replay::reading reading;

    ggml_tensor * const state_rows;  // I32 [n_rs]
    ggml_tensor * const log_rows;    // I32 [n_tokens]

    std::map<ggml_backend_buffer_t, ggml_tensor *> slot_orders;

    // `present` is any node that the graph computes already
    static void add(const llm_graph_context & graph, ggml_tensor * present, ggml_tensor * node, bool is_computed) {
        ggml_tensor * choices[] = { present, node };
        ggml_build_forward_select(graph.gf, choices, 2, is_computed);
    }

    // enough for any rollback of a ubatch like this one, so that drafts of one length reuse one graph
    uint32_t n_fitting(const llama_ubatch & ubatch) const {
        uint32_t n = replay.is_logged(ubatch.n_seq_tokens) ? ubatch.n_seq_tokens - 1 : 0;
        for (const auto & span : replay.get_spans()) {
            n = std::max(n, span.n_tokens);
        }
        return n;
    }
};
