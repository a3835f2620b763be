// whatever is done to the sequences, a replay of the recurrence gives the logits and the saved states of snapshots
//
//   test-recurrent-replay MODEL [N]    with N, the model is split by tensor over N times the first GPU

#include "decode-tokens.h"
#include "llama.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

static constexpr int N_SEQS   = 4;
static constexpr int N_RS_SEQ = 31;
static constexpr int N_STEPS  = 150;

static void require(bool condition, const char * what) {
    if (!condition) {
        fprintf(stderr, "failed to %s\n", what);
        exit(1);
    }
}

// the same calls to a context with snapshots and to one with a replay
class twins {
  public:
    explicit twins(llama_model * model) : n_vocab(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
        auto params            = llama_context_default_params();
        params.n_ctx           = 1024;
        params.n_ubatch        = 128;
        params.n_seq_max       = N_SEQS;
        params.n_rs_seq        = N_RS_SEQ;
        params.kv_unified      = true;
        params.n_threads       = 1;
        params.n_threads_batch = 1;

        for (const bool has_snapshots : { true, false }) {
#ifdef _WIN32
            _putenv_s("LLAMA_RS_SNAPSHOTS", has_snapshots ? "1" : "0");
#else
            setenv("LLAMA_RS_SNAPSHOTS", has_snapshots ? "1" : "0", 1);
#endif
            both.push_back(llama_init_from_model(model, params));
            require(both.back() != nullptr && llama_n_rs_seq(both.back()) == N_RS_SEQ, "create a context");
        }
    }

    ~twins() { std::for_each(both.begin(), both.end(), llama_free); }

    llama_pos length(llama_seq_id seq_id) const {
        return llama_memory_seq_pos_max(llama_get_memory(both[0]), seq_id) + 1;
    }

    // n_tokens has a number for each of the sequences
    void decode(const std::vector<llama_seq_id> & seq_ids, const std::vector<int> & n_tokens) {
        std::vector<decode_token> tokens;
        for (size_t s = 0; s < seq_ids.size(); ++s) {
            for (int t = 0; t < n_tokens[s]; ++t) {
                tokens.push_back({ (llama_token) (rng() % n_vocab), length(seq_ids[s]) + t, seq_ids[s], true });
            }
        }
        for (llama_context * ctx : both) {
            require(decode_tokens(ctx, tokens), "decode");
        }
        for (size_t i = 0; i < tokens.size(); ++i) {
            require(memcmp(llama_get_logits_ith(both[0], i), llama_get_logits_ith(both[1], i),
                           n_vocab * sizeof(float)) == 0,
                    "get the logits of snapshots");
        }
    }

    void decode_shared(const std::vector<llama_seq_id> & seq_ids, int n_tokens) {
        const llama_pos first = length(seq_ids[0]);
        for (llama_context * ctx : both) {
            llama_batch_ext * batch = llama_batch_ext_init(ctx);
            for (llama_pos pos = first; pos < first + n_tokens; ++pos) {
                const int32_t i = llama_batch_ext_add_token(batch, seq_ids[0], pos);
                require(i >= 0 && llama_batch_ext_set_pos(batch, i, &pos), "add a token");
                for (size_t s = 1; s < seq_ids.size(); ++s) {
                    require(llama_batch_ext_add_seq(batch, i, seq_ids[s]), "share a token");
                }
            }
            require(llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "decode");
            llama_batch_ext_free(batch);
        }
    }

    bool remove(llama_seq_id seq_id, llama_pos from) {
        const bool is_done = llama_memory_seq_rm(llama_get_memory(both[0]), seq_id, from, -1);
        require(is_done == llama_memory_seq_rm(llama_get_memory(both[1]), seq_id, from, -1), "roll back alike");
        return is_done;
    }

    // snapshots lose a pending rollback in a copy, so there it goes through a saved state
    void copy(llama_seq_id src, llama_seq_id dst) {
        load(both[0], src, save(both[0], src));
        remove(dst, 0);
        for (llama_context * ctx : both) {
            llama_memory_seq_cp(llama_get_memory(ctx), src, dst, -1, -1);
        }
    }

    void compare_saved(llama_seq_id seq_id) {
        require(save(both[0], seq_id) == save(both[1], seq_id), "save the state of snapshots");
    }

    void exchange_saved(llama_seq_id seq_id) {
        const auto of_snapshots = save(both[0], seq_id);
        load(both[0], seq_id, save(both[1], seq_id));
        load(both[1], seq_id, of_snapshots);
    }

    std::mt19937 rng{ 1 };

  private:
    const int32_t n_vocab;

    std::vector<llama_context *> both;

    static std::vector<uint8_t> save(llama_context * ctx, llama_seq_id seq_id) {
        std::vector<uint8_t> state(llama_state_seq_get_size_ext(ctx, seq_id, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
        require(!state.empty() && state.size() == llama_state_seq_get_data_ext(ctx, state.data(), state.size(), seq_id,
                                                                               LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY),
                "save a state");
        return state;
    }

    static void load(llama_context * ctx, llama_seq_id seq_id, const std::vector<uint8_t> & state) {
        require(state.size() == llama_state_seq_set_data_ext(ctx, state.data(), state.size(), seq_id,
                                                             LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY),
                "load a state");
    }
};

static void test_every_depth(llama_model * model) {
    twins pair(model);
    for (int depth = 1; depth <= N_RS_SEQ; ++depth) {
        pair.decode({ 0 }, { N_RS_SEQ + 1 });
        // saving leaves the rollback possible
        pair.compare_saved(0);
        require(pair.remove(0, pair.length(0) - depth), "roll back");
        if (depth % 2 == 0) {
            pair.compare_saved(0);
        }
    }
    pair.decode({ 0 }, { 1 });
}

// a copy shares its cell and its log, which the original then needs for other tokens
static void test_copy_of_a_rollback(llama_model * model) {
    twins pair(model);
    pair.decode({ 0 }, { 8 });
    require(pair.remove(0, 5), "roll back");
    pair.copy(0, 1);
    pair.decode({ 0 }, { 8 });
    pair.decode({ 1 }, { 8 });
}

static void test_tokens_shared_after_a_rollback(llama_model * model) {
    twins pair(model);
    pair.decode({ 0 }, { 8 });
    require(pair.remove(0, 5), "roll back");
    pair.copy(0, 1);
    pair.decode_shared({ 0, 1 }, 6);
    pair.decode({ 1 }, { 2 });
    pair.decode({ 0 }, { 2 });
}

// the graph stops replaying after a few such tokens
static void test_single_tokens(llama_model * model) {
    twins pair(model);
    pair.decode({ 0 }, { 8 });
    require(pair.remove(0, 5), "roll back");
    for (int i = 0; i < 10; ++i) {
        pair.decode({ 0 }, { 1 });
    }
}

static void test_random_traffic(llama_model * model) {
    twins  pair(model);
    auto & rng = pair.rng;

    const int sizes[] = { 1, 2, 4, 4, 4, 9, N_RS_SEQ + 1, N_RS_SEQ + 2 };

    for (int step = 0; step < N_STEPS; ++step) {
        std::vector<llama_seq_id> seq_ids = { 0, 1, 2, 3 };
        std::shuffle(seq_ids.begin(), seq_ids.end(), rng);
        seq_ids.resize(1 + rng() % N_SEQS);

        std::vector<int> n_tokens(seq_ids.size(), sizes[rng() % std::size(sizes)]);
        n_tokens.back() = rng() % 2 ? n_tokens.back() : sizes[rng() % std::size(sizes)];
        pair.decode(seq_ids, n_tokens);

        for (size_t s = 0; s < seq_ids.size(); ++s) {
            if (const int depth = rng() % n_tokens[s]; depth > 0 && n_tokens[s] <= N_RS_SEQ + 1) {
                require(pair.remove(seq_ids[s], pair.length(seq_ids[s]) - depth), "roll back");
            }
        }

        const llama_seq_id one = rng() % N_SEQS;
        if (const int what = rng() % 10; what == 0 && pair.length(one) > 0) {
            pair.compare_saved(one);
        } else if (what == 1 && pair.length(one) > 0) {
            pair.exchange_saved(one);
        } else if (what == 2 && pair.length(one) > 0) {
            pair.copy(one, (one + 1) % N_SEQS);
        }

        for (llama_seq_id seq_id = 0; seq_id < N_SEQS; ++seq_id) {
            if (pair.length(seq_id) > 150) {
                pair.remove(seq_id, 0);
            }
        }
    }
}

int main(int argc, char ** argv) {
    require(argc == 2 || argc == 3, "get the path of a model");

    ggml_backend_load_all();

    auto params = llama_model_default_params();

    std::vector<ggml_backend_dev_t> devices;
    if (argc == 3) {
        devices.assign(atoi(argv[2]), ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU));
        require(devices[0] != nullptr, "find a GPU");
        devices.push_back(nullptr);
        params.devices    = devices.data();
        params.split_mode = LLAMA_SPLIT_MODE_TENSOR;
    }

    llama_model * model = llama_model_load_from_file(argv[1], params);
    require(model != nullptr, "load the model");

    test_every_depth(model);
    test_copy_of_a_rollback(model);
    test_tokens_shared_after_a_rollback(model);
    test_single_tokens(model);
    test_random_traffic(model);

    llama_model_free(model);
    return 0;
}
