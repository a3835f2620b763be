// Preloaded into a server, this logs each time that ggml plans the memory of a graph. A scheduler waits for every
// device before it does that, so it should happen only when a context is made.

#include "ggml-alloc.h"

#include <dlfcn.h>

#include <cstdio>

bool ggml_gallocr_reserve_n(ggml_gallocr_t allocator, ggml_cgraph * graph, const int * nodes, const int * leafs) {
    fprintf(stderr, "\nplanned %d nodes for %p\n", ggml_graph_n_nodes(graph), (void *) allocator);
    return ((decltype(&ggml_gallocr_reserve_n)) dlsym(RTLD_NEXT, __func__))(allocator, graph, nodes, leafs);
}
