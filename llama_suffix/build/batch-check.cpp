// batch-check MODEL LARGEST_BATCH WINDOW
//
// Decodes one fixed text on the CPU, a token at a time. Then decodes it on the cards in the ways that drafts do, and
// prints for each case how far its logits lie from the CPU's. batches.py reads the output and judges it.

#include "llama.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

namespace {

using token_list = std::vector<llama_token>;

// One token comes before every batch, so that the batch starts from a real state. Two follow it, to read that state.
constexpr int N_BEFORE = 1, N_AFTER = 2;

// Above the size at which back ends change kernels, so that both kinds write the snapshots for a rollback.
constexpr int LONG_BATCH = 24;

constexpr double NOT_A_NUMBER = 1e9;

void require(bool holds, const char * what) {
    if (!holds) {
        std::fprintf(stderr, "batch-check: cannot %s\n", what);
        std::exit(1);
    }
}

// Intel's compilers assume by default that there is no NaN, and then drop std::isfinite.
bool is_finite(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof(bits));
    return (bits >> 23 & 0xff) != 0xff;
}

struct decoder {
    llama_model *   model;
    llama_context * ctx;
    llama_batch     batch;
    int             n_vocab;

    decoder(const char * path, bool on_cards, int n_longest, int window) {
        ggml_backend_dev_t no_devices[] = { nullptr };

        auto model_params         = llama_model_default_params();
        model_params.n_gpu_layers = on_cards ? 999 : 0;
        model_params.devices      = on_cards ? nullptr : no_devices;
        model                     = llama_model_load_from_file(path, model_params);
        require(model != nullptr, "load the model");

        auto params  = llama_context_default_params();
        params.n_ctx = params.n_batch = params.n_ubatch = 2 * n_longest;
        params.n_threads = params.n_threads_batch = 1;
        params.n_rs_seq                           = window;
        ctx                                       = llama_init_from_model(model, params);
        require(ctx != nullptr, "create a context");

        batch   = llama_batch_init(n_longest, 0, 1);
        n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    }

    decoder(const decoder &)             = delete;
    decoder & operator=(const decoder &) = delete;

    ~decoder() {
        llama_batch_free(batch);
        llama_free(ctx);
        llama_model_free(model);
    }

    // with the logits of every token, as when a draft is verified
    void decode(const token_list & text, int first, int count) {
        batch.n_tokens = count;
        for (int i = 0; i < count; ++i) {
            batch.token[i]     = text[first + i];
            batch.pos[i]       = first + i;
            batch.n_seq_id[i]  = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i]    = true;
        }
        require(llama_decode(ctx, batch) == 0, "decode a batch");
    }

    bool try_to_forget_from(int position) { return llama_memory_seq_rm(llama_get_memory(ctx), 0, position, -1); }

    void forget_from(int position) { require(try_to_forget_from(position), "take back tokens"); }
};

struct comparison {
    decoder &                       cards;
    token_list                      text;
    std::vector<std::vector<float>> expected;
    std::string                     name  = "";
    double                          worst = 0;

    void decode_and_compare(int first, int count) {
        cards.decode(text, first, count);
        for (int i = 0; i < count; ++i) {
            const float * actual   = llama_get_logits_ith(cards.ctx, i);
            const auto &  right    = expected[first + i];
            double        distance = 0, length = 0;
            for (size_t k = 0; k < right.size(); ++k) {
                const double difference = is_finite(actual[k]) ? (double) actual[k] - right[k] : NOT_A_NUMBER;
                distance += difference * difference;
                length += right[k] * right[k];
            }
            worst = std::max(worst, std::sqrt(distance / length));
        }
    }

    // The name is written first, so that a crash shows which case it was.
    void begin(const char * kind, int n_tokens) {
        name = std::string(kind) + " " + std::to_string(n_tokens);
        std::printf("\nbegin %s\n", name.c_str());
        std::fflush(stdout);
        worst = 0;
    }

    void restart() {
        cards.forget_from(0);
        decode_and_compare(0, N_BEFORE);
    }

    void go_on_from(int position) {
        for (int i = 0; i < N_AFTER; ++i) {
            decode_and_compare(position + i, 1);
        }
    }

    void end() {
        std::printf("\nresult %s %g\n", name.c_str(), worst);
        std::fflush(stdout);
    }

    void decode_with_wrong_end(int n_batch, int n_wrong) {
        token_list draft = text;
        for (int i = N_BEFORE + n_batch - n_wrong; i < N_BEFORE + n_batch; ++i) {
            draft[i] = (draft[i] + 1) % cards.n_vocab;
        }
        cards.decode(draft, N_BEFORE, n_batch);
    }

    void check_batch(int n_batch) {
        begin("batch", n_batch);
        restart();
        decode_and_compare(N_BEFORE, n_batch);
        go_on_from(N_BEFORE + n_batch);
        end();
    }

    void check_rollback(int depth, int window) {
        begin("rollback", depth);
        for (const int n_batch : { depth + 1, window + 1, window + LONG_BATCH }) {
            restart();
            decode_with_wrong_end(n_batch, depth);
            // Newer versions keep no snapshots of a batch that is longer than the window, and say so.
            if (cards.try_to_forget_from(N_BEFORE + n_batch - depth)) {
                go_on_from(N_BEFORE + n_batch - depth);
            } else {
                require(n_batch > window + 1, "take back tokens");
            }
        }
        end();
    }

    // Beyond the window the server restores the state from before the draft, and decodes the right tokens again.
    void check_checkpoint(int depth) {
        constexpr int n_right = 3;
        constexpr auto flags  = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;

        begin("checkpoint", depth);
        restart();
        std::vector<uint8_t> state(llama_state_seq_get_size_ext(cards.ctx, 0, flags));
        require(llama_state_seq_get_data_ext(cards.ctx, state.data(), state.size(), 0, flags) > 0, "save the state");
        decode_with_wrong_end(n_right + depth, depth);
        require(llama_state_seq_set_data_ext(cards.ctx, state.data(), state.size(), 0, flags) > 0, "restore the state");
        cards.forget_from(N_BEFORE);
        decode_and_compare(N_BEFORE, n_right);
        go_on_from(N_BEFORE + n_right);
        end();
    }
};

}  // namespace

int main(int argc, char ** argv) {
    require(argc == 4, "run without MODEL, LARGEST_BATCH and WINDOW");
    const int largest = std::atoi(argv[2]), window = std::atoi(argv[3]);
    require(window >= 0 && largest >= window + LONG_BATCH + 3, "check so small a batch");

    ggml_backend_load_all();
    llama_backend_init();
    require(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) || ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU),
            "find a card");

    const int  n_text = N_BEFORE + largest + N_AFTER;
    decoder    cpu(argv[1], false, n_text, 0), cards(argv[1], true, n_text, window);
    comparison check{ cards, {}, {} };

    std::minstd_rand random;  // the standard fixes its numbers
    for (int position = 0; position < n_text; ++position) {
        check.text.push_back(random() % cpu.n_vocab);
        cpu.decode(check.text, position, 1);
        const float * logits = llama_get_logits_ith(cpu.ctx, 0);
        require(std::all_of(logits, logits + cpu.n_vocab, is_finite) && *std::max_element(logits, logits + cpu.n_vocab) > 0,
                "get usable logits from the CPU");
        check.expected.emplace_back(logits, logits + cpu.n_vocab);
    }

    for (int n_batch = 1; n_batch <= largest; ++n_batch) {
        check.check_batch(n_batch);
    }
    for (int depth = 1; depth <= window; ++depth) {
        check.check_rollback(depth, window);
    }
    for (const int depth : { window + 1, window + LONG_BATCH, largest - 3 }) {
        check.check_checkpoint(depth);
    }
    return 0;
}
