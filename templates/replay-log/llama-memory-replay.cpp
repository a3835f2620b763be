#include "llama-memory-replay.h"

#include "llama-context.h"
#include "llama-memory-recurrent.h"
#include "llama-model.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace {

constexpr char LOG_PREFIX[] = "cache_log";

// beta's rows follow g's, and some back ends need a view to start at a multiple of 256 bytes
int64_t n_gate_rows(int64_t n_tokens) {
    return GGML_PAD(n_tokens, 256 / sizeof(float));
}

}  // namespace

class llama_memory_replay::update : public llama_memory_context_i {
  public:
    explicit update(llama_memory_replay & replay) : replay(replay) {}

    bool next() override { return false; }

    bool apply() override { return replay.compute_settled(); }

    const llama_ubatch & get_ubatch() const override { GGML_ABORT("an update has no ubatch"); }

    llama_memory_status get_status() const override { return LLAMA_MEMORY_STATUS_SUCCESS; }

  private:
    llama_memory_replay & replay;
};

bool llama_memory_replay::suits(const llama_model & model) {
    if (const char * value = getenv("LLAMA_RS_SNAPSHOTS"); value != nullptr && atoi(value) != 0) {
        return false;
    }

    // this back end finds a rollback by the snapshots in the graph
    for (const auto & device : model.devices) {
        if (strncmp(ggml_backend_dev_name(device.dev), "OPENVINO", 8) == 0) {
            return false;
        }
    }

    // those with one gate for each head, whose states go through build_rs() and build_recurrent_attn()
    switch (model.arch) {
        case LLM_ARCH_QWEN35:
        case LLM_ARCH_QWEN35MOE:
        case LLM_ARCH_QWEN4EXP:
        case LLM_ARCH_CLOVER_MOE:
            return true;
        default:
            return false;
    }
}

bool llama_memory_replay::is_log(const ggml_tensor * tensor) {
    return strncmp(tensor->name, LOG_PREFIX, strlen(LOG_PREFIX)) == 0;
}

ggml_backend_meta_split_state llama_memory_replay::split_log(const ggml_tensor *                 log,
                                                             const llama_model &                 model,
                                                             ggml_backend_meta_get_split_state_t split,
                                                             void *                              userdata) {
    const int64_t n_embd_s = model.hparams.n_embd_s();

    ggml_tensor states = *log;
    states.ne[0]       = n_embd_s;
    ggml_format_name(&states, "cache_s%s", strrchr(log->name, '_'));

    // nothing reads the log from outside the graph, so only the size of each device's share matters
    ggml_backend_meta_split_state result = split(&states, userdata);
    GGML_ASSERT(result.n_segments == 1);
    for (int64_t & share : result.ne) {
        share = share * result.nr[0] * log->ne[0] / n_embd_s;
    }
    result.nr[0] = 1;
    return result;
}

llama_memory_replay::llama_memory_replay(llama_memory_recurrent & mem, const llama_hparams & hparams) :
    mem(mem),
    hparams(hparams),
    n_slot_rows(mem.n_rs_seq + 1),
    blank_row(mem.rs_idx.size() * n_slot_rows),
    layers(hparams.n_layer()),
    logged(mem.rs_idx.size()) {}

void llama_memory_replay::add_layer(ggml_context * ctx, int32_t il) {
    const int64_t n_embd_kv = hparams.ssm_d_state * hparams.ssm_n_group + hparams.ssm_d_inner;

    layer & log = layers[il];
    log.kv      = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, n_embd_kv, blank_row + 1);
    log.gates   = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, hparams.ssm_dt_rank, 2 * n_gate_rows(blank_row + 1));
    ggml_format_name(log.kv, "%skv_l%d", LOG_PREFIX, il);
    ggml_format_name(log.gates, "%sgates_l%d", LOG_PREFIX, il);
}

void llama_memory_replay::seq_cp(llama_seq_id src, llama_seq_id dst) {
    logged[dst]     = logged[src];
    mem.rs_idx[dst] = mem.rs_idx[src];
}

llama_memory_replay::span llama_memory_replay::pending(llama_seq_id seq_id) const {
    const span     last   = logged[seq_id];
    const uint32_t n_back = mem.rs_idx[seq_id];

    // without a rollback, or once it is settled, the newest state is the true one
    return { last.slot, n_back > 0 && n_back < last.n_tokens ? last.n_tokens - n_back : 0 };
}

bool llama_memory_replay::is_states(const ggml_tensor * tensor) const {
    return std::find(mem.s_l.begin(), mem.s_l.end(), tensor) != mem.s_l.end();
}

bool llama_memory_replay::is_logged(uint32_t n_seq_tokens) const {
    return n_seq_tokens > 1 && n_seq_tokens <= n_slot_rows;
}

void llama_memory_replay::begin(const llama_ubatch & ubatch) {
    spans.clear();
    for (uint32_t s = 0; s < ubatch.n_seqs; ++s) {
        const llama_seq_id source = ubatch.seq_id[s * ubatch.n_seq_tokens][0];
        spans.push_back(pending(source));

        // of the sequences that share a cell, the graph uses up only the first one's rollback
        const uint32_t n_back = mem.rs_idx[source];
        for (const llama_seq_id seq_id : mem.cells[mem.head + s].seq_id) {
            mem.rs_idx[seq_id] = seq_id == *mem.cells[mem.head + s].seq_id.begin() ? n_back : 0;
        }
    }

    // the graph reads the log before it writes, so only the slots of other sequences are taken
    for (uint32_t i = 0; i < ubatch.n_seqs_unq; ++i) {
        logged[ubatch.seq_id_unq[i]] = {};
    }
    std::vector<bool> is_taken(logged.size());
    for (const span & other : logged) {
        is_taken[other.slot] = is_taken[other.slot] || other.n_tokens > 0;
    }

    new_slots.clear();
    for (uint32_t s = 0, slot = 0; s < ubatch.n_seqs && is_logged(ubatch.n_seq_tokens); ++s, ++slot) {
        while (is_taken[slot]) {
            ++slot;
        }
        new_slots.push_back(slot);
        for (const llama_seq_id seq_id : mem.cells[mem.head + s].seq_id) {
            logged[seq_id] = { slot, ubatch.n_seq_tokens };
        }
    }
}

int32_t llama_memory_replay::state_row(uint32_t i) const {
    const bool is_replayed = i < spans.size() && spans[i].n_tokens > 0;

    return mem.cells[mem.head + i].src0 + (is_replayed ? mem.size : 0);
}

int32_t llama_memory_replay::log_row(uint32_t s, uint32_t t) const {
    return new_slots[s] * n_slot_rows + t;
}

llama_memory_replay::reading::reading(ggml_context * ctx, int64_t n_tokens, int64_t n_seqs) :
    n_tokens(n_tokens),
    n_seqs(n_seqs),
    gate_rows(ggml_new_tensor_1d(ctx, GGML_TYPE_I32, n_gate_rows(n_tokens * n_seqs) + n_tokens * n_seqs)),
    kv_rows(ggml_view_1d(ctx, gate_rows, n_tokens * n_seqs, 0)) {
    ggml_set_input(gate_rows);
    ggml_set_name(gate_rows, "rs_replay_rows");
}

void llama_memory_replay::set_input(const reading & inp, const std::vector<span> & of) const {
    const int64_t first_beta = n_gate_rows(inp.n_tokens * inp.n_seqs);

    std::vector<int32_t> rows(inp.gate_rows->ne[0], blank_row);
    for (size_t s = 0; s < of.size(); ++s) {
        GGML_ASSERT(of[s].n_tokens <= inp.n_tokens);

        for (uint32_t t = 0; t < of[s].n_tokens; ++t) {
            const int64_t i = s * inp.n_tokens + t;

            rows[i]              = of[s].slot * n_slot_rows + t;
            rows[first_beta + i] = rows[i] + n_gate_rows(blank_row + 1);
        }
    }
    ggml_backend_tensor_set(inp.gate_rows, rows.data(), 0, ggml_nbytes(inp.gate_rows));
}

ggml_tensor * llama_memory_replay::build_replay(ggml_context *  ctx,
                                                int32_t         il,
                                                ggml_tensor *   s,
                                                const reading & inp,
                                                uint32_t        first) const {
    const int64_t S   = hparams.ssm_d_state;
    const int64_t H_k = hparams.ssm_n_group;
    const int64_t H_v = hparams.ssm_dt_rank;

    const auto heads = [&](ggml_tensor * rows, int64_t size, int64_t n_heads, size_t offset) {
        return ggml_view_4d(ctx, rows, size, n_heads, inp.n_tokens, inp.n_seqs, size * sizeof(float), rows->nb[1],
                            rows->nb[1] * inp.n_tokens, offset);
    };

    ggml_tensor * kv    = ggml_get_rows(ctx, layers[il].kv, inp.kv_rows);
    ggml_tensor * gates = ggml_get_rows(ctx, layers[il].gates, inp.gate_rows);

    ggml_tensor * k    = heads(kv, S, H_k, 0);
    ggml_tensor * v    = heads(kv, S, H_v, S * H_k * sizeof(float));
    ggml_tensor * g    = heads(gates, 1, H_v, 0);
    ggml_tensor * beta = heads(gates, 1, H_v, n_gate_rows(inp.n_tokens * inp.n_seqs) * gates->nb[1]);

    // the state does not depend on the queries, so the keys stand in for them
    ggml_tensor * result = ggml_gated_delta_net(ctx, k, k, v, g, beta, s, /*K=*/1);

    // in this form, most back ends write the state straight to its place
    ggml_tensor * states = mem.s_l[il];
    ggml_tensor * src =
        ggml_view_2d(ctx, result, states->ne[0], inp.n_seqs, states->nb[1], ggml_nelements(v) * sizeof(float));
    ggml_tensor * dst = ggml_view_2d(ctx, states, states->ne[0], inp.n_seqs, states->nb[1], first * states->nb[1]);

    return ggml_cpy(ctx, src, dst);
}

std::vector<ggml_tensor *> llama_memory_replay::build_log(ggml_context * ctx,
                                                          int32_t        il,
                                                          ggml_tensor *  k,
                                                          ggml_tensor *  v,
                                                          ggml_tensor *  g,
                                                          ggml_tensor *  beta,
                                                          ggml_tensor *  rows) const {
    const auto write = [&](ggml_tensor * heads, ggml_tensor * log, size_t offset) {
        GGML_ASSERT(heads->nb[1] == heads->ne[0] * sizeof(float) && heads->nb[3] == heads->ne[2] * heads->nb[2]);

        const int64_t width = heads->ne[0] * heads->ne[1];

        return ggml_set_rows(ctx, ggml_view_2d(ctx, log, width, blank_row, log->nb[1], offset),
                             ggml_view_2d(ctx, heads, width, rows->ne[0], heads->nb[2], 0), rows);
    };

    const layer & log = layers[il];
    GGML_ASSERT(k->ne[0] * k->ne[1] + v->ne[0] * v->ne[1] == log.kv->ne[0] && g->ne[0] * g->ne[1] == log.gates->ne[0]);

    return {
        write(k, log.kv, 0),
        write(v, log.kv, k->ne[0] * k->ne[1] * sizeof(float)),
        write(g, log.gates, 0),
        write(beta, log.gates, n_gate_rows(blank_row + 1) * log.gates->nb[1]),
    };
}

void llama_memory_replay::settle(llama_seq_id seq_id) {
    for (llama_seq_id each = 0; each < (llama_seq_id) logged.size(); ++each) {
        if ((seq_id != -1 && seq_id != each) || mem.cells[each].tail < 0 || pending(each).n_tokens == 0) {
            continue;
        }

        // an update makes the context plan its own graph again, so what that depends on has to be current
        lctx->synchronize();
        lctx->sched_reserve();

        settling = each;
        lctx->memory_update(false);
        settling = -1;

        if (pending(each).n_tokens > 0) {
            throw std::runtime_error("failed to replay the recurrent state");
        }
    }
}

llama_memory_context_ptr llama_memory_replay::init_update(llama_context * lctx) {
    // every decode comes here first, so the context is known before anything is logged
    this->lctx = lctx;

    return settling >= 0 ? std::make_unique<update>(*this) : nullptr;
}

bool llama_memory_replay::compute_settled() {
    const span     kept = pending(settling);
    const uint32_t cell = mem.cells[settling].tail;

    ggml_backend_sched_reset(lctx->get_sched());

    llm_graph_result * res = lctx->get_gf_res_reserve();
    res->reset();

    ggml_context * ctx = res->get_ctx();
    const reading  inp(ctx, kept.n_tokens, 1);

    for (size_t il = 0; il < layers.size(); ++il) {
        if (ggml_tensor * states = mem.s_l[il]) {
            const int64_t S = hparams.ssm_d_state;

            ggml_tensor * older = ggml_view_1d(ctx, states, states->ne[0], (mem.size + cell) * states->nb[1]);
            older               = ggml_reshape_3d(ctx, older, S, S, hparams.ssm_dt_rank);
            ggml_build_forward_expand(res->get_gf(), build_replay(ctx, il, older, inp, cell));
        }
    }

    if (!ggml_backend_sched_alloc_graph(lctx->get_sched(), res->get_gf())) {
        return false;
    }
    set_input(inp, { kept });
    if (lctx->graph_compute(res->get_gf(), false) != GGML_STATUS_SUCCESS) {
        return false;
    }
    ggml_backend_sched_synchronize(lctx->get_sched());

    for (const llama_seq_id seq_id : mem.cells[cell].seq_id) {
        logged[seq_id] = {};
    }
    return true;
}
