#pragma once

#include "ggml-backend.h"
#include "llama-batch.h"
#include "llama-memory.h"

#include <vector>

class llama_memory_recurrent;

struct llama_hparams;
struct llama_model;

// Rolls a Gated DeltaNet state back without a snapshot for each token.
//
// A cell has two states: the newest one, and the one from before its last ubatch. A log has what that ubatch fed to the
// recurrence. After a rollback, the next ubatch starts from the older state and first runs the recurrence over the
// tokens that stay. The convolution's state is small, and keeps its snapshots.
class llama_memory_replay {
  public:
    static constexpr uint32_t N_STATES = 2;

    // the tokens that a sequence has to replay, from the start of a slot of the log
    struct span {
        uint32_t slot     = 0;
        uint32_t n_tokens = 0;
    };

    // a graph's input that says which rows of the log it replays
    struct reading {
        reading(ggml_context * ctx, int64_t n_tokens, int64_t n_seqs);

        const int64_t n_tokens;
        const int64_t n_seqs;

        ggml_tensor * const gate_rows;
        ggml_tensor * const kv_rows;  // a view of their start
    };

    // env: LLAMA_RS_SNAPSHOTS=1 makes it false
    static bool suits(const llama_model & model);

    // with a split by tensor, a device logs the heads whose state it has
    static bool                          is_log(const ggml_tensor * tensor);
    static ggml_backend_meta_split_state split_log(const ggml_tensor *                 log,
                                                   const llama_model &                 model,
                                                   ggml_backend_meta_get_split_state_t split,
                                                   void *                              userdata);

    llama_memory_replay(llama_memory_recurrent & mem, const llama_hparams & hparams);

    // adds two tensors to ctx
    void add_layer(ggml_context * ctx, int32_t il);

    void seq_cp(llama_seq_id src, llama_seq_id dst);

    // after the ubatch has got its cells, and before the graph's inputs use up the pending rollbacks
    void begin(const llama_ubatch & ubatch);

    // makes the newest state the true one, for a reader outside the graph; -1 stands for all sequences
    void settle(llama_seq_id seq_id);

    // the update that settle() asks the context for, or else null
    llama_memory_context_ptr init_update(llama_context * lctx);

    //
    // for the graph of the ubatch that has begun
    //

    bool is_states(const ggml_tensor * tensor) const;

    bool is_logged(uint32_t n_seq_tokens) const;

    // for each of its sequences
    const std::vector<span> & get_spans() const { return spans; }

    // the row of the states that cell i of its range starts from
    int32_t state_row(uint32_t i) const;

    // the row of the log for token t of its sequence s
    int32_t log_row(uint32_t s, uint32_t t) const;

    // shorter spans are filled up with a token that leaves the state as it is
    void set_input(const reading & inp, const std::vector<span> & of) const;

    // the node that replays from the states s, and stores the result in the states from row `first` on
    ggml_tensor * build_replay(ggml_context *  ctx,
                               int32_t         il,
                               ggml_tensor *   s,
                               const reading & inp,
                               uint32_t        first) const;

    // the nodes that write the inputs of the recurrence to the given rows of the log
    std::vector<ggml_tensor *> build_log(ggml_context * ctx,
                                         int32_t        il,
                                         ggml_tensor *  k,
                                         ggml_tensor *  v,
                                         ggml_tensor *  g,
                                         ggml_tensor *  beta,
                                         ggml_tensor *  rows) const;

  private:
    class update;

    // A row of kv has a token's key and value. The gates have the same rows, and then those for beta.
    struct layer {
        ggml_tensor * kv    = nullptr;
        ggml_tensor * gates = nullptr;
    };

    llama_memory_recurrent & mem;

    const llama_hparams & hparams;

    const uint32_t n_slot_rows;
    const uint32_t blank_row;  // never written, so its g and beta are 0

    std::vector<layer> layers;

    std::vector<span> logged;  // by seq_id: what its last ubatch wrote; copies of a sequence share a slot

    std::vector<span>     spans;
    std::vector<uint32_t> new_slots;

    llama_context * lctx = nullptr;

    llama_seq_id settling = -1;

    span pending(llama_seq_id seq_id) const;

    bool compute_settled();
};
