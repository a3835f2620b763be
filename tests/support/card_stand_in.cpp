// A ggml back end that says it is a card, and computes on the CPU. It exists so that faults can be planted in it.
//
//   STAND_IN_BAD_BATCHES=2,8   products with quantised weights are wrong in batches of 2 to 8 tokens
//   STAND_IN_CRASH=17          the program ends in a batch of 17 tokens
//   STAND_IN_BAD_SNAPSHOT=5    the convolution's state that a rollback of 5 tokens returns to is lost
//   STAND_IN_FREE_MIB=900      it has this much free memory, and so ends where the output matrix needs scratch memory
//   STAND_IN_DIRECT=80         a product needs scratch memory above this many tokens, as on SYCL; the default is 8
//   STAND_IN_STEP_MS=15        it computes as the CPU does, but a batch of any size takes this much longer
//   STAND_IN_OUTPUT_MS=50      a product with the whole output matrix takes this much longer
//   STAND_IN_CARDS=2           there are two such cards, over which a model can be split

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

static ggml_backend_dev_t       cpu;
static ggml_backend_device      cards[2];
static ggml_backend_buffer_type memories[2];
static ggml_backend_reg         registry;

static ggml_status (*compute_on_cpu)(ggml_backend_t, ggml_cgraph *);
static void (*free_on_cpu)(ggml_backend_t);

static const char * const names[] = { "SYCL0", "SYCL1" };

static size_t scratch_bytes;

static int setting(const char * name, int * second = nullptr) {
    int first = 0, unused;
    if (const char * value = getenv(name)) {
        sscanf(value, "%d,%d", &first, second ? second : &unused);
    }
    return first;
}

static void spoil_product(ggml_tensor * product) {
    int       last = 0, first = setting("STAND_IN_BAD_BATCHES", &last);
    const int n_batch = product->ne[1];
    if (n_batch > 0 && n_batch == setting("STAND_IN_CRASH")) {
        _Exit(7);
    }
    const bool needs_scratch = n_batch > std::max(8, setting("STAND_IN_DIRECT"));
    if (needs_scratch) {
        scratch_bytes = std::max(scratch_bytes, sizeof(float) * ggml_nelements(product->src[0]));
    }
    if (needs_scratch && strcmp(product->src[0]->name, "output.weight") == 0) {
        fputs("the stand-in takes scratch memory\n", stderr);
        if (setting("STAND_IN_FREE_MIB") > 0) {
            _Exit(8);
        }
    }
    if (ggml_is_quantized(product->src[0]->type) && first > 0 && first <= n_batch && n_batch <= last) {
        memset((char *) product->data + (n_batch - 1) * product->nb[1], 0, product->nb[1]);  // the last token is skipped
    }
}

// As a card that computes in half precision would.
static void round_to_half(ggml_tensor * product) {
    float * values = (float *) product->data;
    for (int64_t i = 0; i < ggml_nelements(product); ++i) {
        uint32_t bits;
        memcpy(&bits, values + i, 4);
        bits = (bits + 0x1000) & ~0x1fffu;
        memcpy(values + i, &bits, 4);
    }
}

static ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    for (int first = 0, i = 0; i < graph->n_nodes; ++i) {
        ggml_tensor * node = graph->nodes[i];
        const bool is_product = node->op == GGML_OP_MUL_MAT && strstr(node->src[0]->name, ".weight");
        if (is_product || i + 1 == graph->n_nodes) {
            ggml_cgraph part = *graph;  // newer libraries do not export ggml_graph_view
            part.nodes += first;
            part.n_nodes = i + 1 - first;
            part.uid     = 0;
            compute_on_cpu(backend, &part);
            first = i + 1;
        }
        if (is_product && node->ne[1] > 0 && strcmp(node->src[0]->name, "output.weight") == 0) {
            usleep(1000 * setting("STAND_IN_OUTPUT_MS"));
        }
        if (is_product && setting("STAND_IN_STEP_MS") > 0) {
            if (strcmp(node->src[0]->name, "blk.0.ffn_down.weight") == 0) {
                usleep(1000 * setting("STAND_IN_STEP_MS"));
            }
        } else if (is_product) {
            round_to_half(node);
            spoil_product(node);
        }
    }
    fputs("as a library in verbose mode prints", stdout);
    const int depth = setting("STAND_IN_BAD_SNAPSHOT");
    for (int i = 0; depth > 0 && i < graph->n_nodes; ++i) {
        ggml_tensor * states = graph->nodes[i]->view_src;
        if (states && strncmp(states->name, "cache_r_l", 9) == 0 && depth < states->ne[1]) {
            memset((char *) states->data + depth * states->nb[1], 0, states->nb[1]);
        }
    }
    return GGML_STATUS_SUCCESS;
}

static ggml_backend_t start(ggml_backend_dev_t card, const char * params) {
    ggml_backend_t backend       = ggml_backend_dev_init(cpu, params);
    compute_on_cpu               = backend->iface.graph_compute;
    backend->iface.graph_compute = compute;
    backend->device              = card;

    free_on_cpu         = backend->iface.free;
    backend->iface.free = [](ggml_backend_t ended) {
        scratch_bytes = 0;
        free_on_cpu(ended);
    };
    return backend;
}

static ggml_backend_buffer_type_t memory_of(ggml_backend_dev_t card) {
    return &memories[card - cards];
}

static ggml_backend_buffer_t in(ggml_backend_buffer_type_t memory, ggml_backend_buffer_t buffer) {
    buffer->buft = memory;
    return buffer;
}

// The server tells that weights are on a card by their memory not being the host's.
static void give_its_own_memory(ggml_backend_device & card) {
    auto & memory             = *memory_of(&card);
    memory                    = *ggml_backend_cpu_buffer_type();
    memory.device             = &card;
    memory.iface.get_name     = [](ggml_backend_buffer_type_t type) { return names[type - memories]; };
    memory.iface.is_host      = nullptr;
    memory.iface.alloc_buffer = [](ggml_backend_buffer_type_t type, size_t size) {
        return in(type, ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size));
    };

    card.iface.get_buffer_type = memory_of;
    card.iface.supports_buft   = [](ggml_backend_dev_t own, ggml_backend_buffer_type_t type) {
        return type == memory_of(own);
    };
    card.iface.buffer_from_host_ptr = [](ggml_backend_dev_t own, void * start, size_t size, size_t) {
        return in(memory_of(own), ggml_backend_cpu_buffer_from_ptr(start, size));
    };
}

static void set_up(ggml_backend_device & card) {
    card                       = *cpu;
    card.reg                   = &registry;
    card.iface.get_name        = [](ggml_backend_dev_t own) { return names[own - cards]; };
    card.iface.get_description = [](ggml_backend_dev_t) { return "A stand-in card"; };
    card.iface.get_type        = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    card.iface.init_backend    = start;
    give_its_own_memory(card);
    if (setting("STAND_IN_FREE_MIB") > 0) {
        card.iface.get_memory = [](ggml_backend_dev_t, size_t * free, size_t * total) {
            *total = (size_t) setting("STAND_IN_FREE_MIB") << 21;
            *free  = *total / 2 - scratch_bytes;
        };
    }
}

// Back ends for cards are loaded before the CPU's, so this one loads it.
static ggml_backend_reg_t cpu_registry() {
    Dl_info own;
    dladdr((void *) cpu_registry, &own);
    const std::string path = own.dli_fname;
    void * library = dlopen((path.substr(0, path.rfind('/')) + "/libggml-cpu.so").c_str(), RTLD_NOW);
    return ((ggml_backend_init_t) dlsym(library, "ggml_backend_init"))();
}

extern "C" ggml_backend_reg_t ggml_backend_init() {
    registry = *cpu_registry();
    cpu      = ggml_backend_reg_dev_get(cpu_registry(), 0);

    for (auto & card : cards) {
        set_up(card);
    }

    registry.iface.get_name         = [](ggml_backend_reg_t) { return "SYCL"; };
    registry.iface.get_device_count = [](ggml_backend_reg_t) -> size_t { return setting("STAND_IN_CARDS") == 2 ? 2 : 1; };
    registry.iface.get_device       = [](ggml_backend_reg_t, size_t i) { return &cards[i]; };
    return &registry;
}
