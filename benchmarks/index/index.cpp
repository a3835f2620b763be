// Times this project's index and Arctic's on the same tokens, and prints one JSON object.
//
// usage: index TOKENS N_INDEXED      TOKENS is raw int32; those after the first N_INDEXED are drafted for

#include "suffix-tree.h"
#include "suffix_tree.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <new>
#include <string>

// Both are weighed alike: by the bytes that they hold from operator new.
static size_t live_bytes = 0;

void * operator new(size_t size) {
    auto * block = static_cast<size_t *>(std::malloc(size + 2 * sizeof(size_t)));
    if (block == nullptr) {
        throw std::bad_alloc();
    }
    live_bytes += block[0] = size;
    return block + 2;
}

void operator delete(void * pointer) noexcept {
    if (pointer != nullptr) {
        auto * block = static_cast<size_t *>(pointer) - 2;
        live_bytes -= block[0];
        std::free(block);
    }
}

void operator delete(void * pointer, size_t) noexcept {
    operator delete(pointer);
}

namespace {

// vLLM's defaults
constexpr int   DEPTH    = 24;
constexpr float FACTOR   = 1.0f;
constexpr float MIN_PROB = 0.1f;

constexpr int    REPEATS     = 3;
constexpr size_t N_EXTENSION = 1000;

using token_span = std::span<const int32_t>;

struct ours {
    common_suffix_tree tree;

    void set_prompt(token_span prompt, size_t /*n_known*/) { tree.assign(prompt.data(), prompt.size()); }

    void push(int32_t token) { tree.push(token); }

    std::vector<int32_t> draft(token_span context) const {
        common_suffix_draft best;
        tree.speculate(context.data(), context.size(), { DEPTH, DEPTH, 1, FACTOR, MIN_PROB }, best);
        return std::move(best.tokens);
    }
};

struct arctic {
    SuffixTree tree{ DEPTH };

    void set_prompt(token_span prompt, size_t n_known) { tree.extend(0, prompt.subspan(n_known)); }

    void push(int32_t token) { tree.append(0, token); }

    std::vector<int32_t> draft(token_span context) {
        return tree.speculate(context, DEPTH, FACTOR, 0.0f, MIN_PROB, false).token_ids;
    }
};

template <typename F> double milliseconds(F work) {
    const auto started = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - started).count();
}

template <typename Index> void measure(const char * name, token_span tokens, size_t n_indexed) {
    double index_ms = 1e30, extend_ms = 1e30, draft_us = 1e30;
    double bytes = 0, accepted = 0;

    for (int repeat = 0; repeat < REPEATS; ++repeat) {
        const size_t before = live_bytes;

        Index index;
        index_ms = std::min(index_ms, milliseconds([&] { index.set_prompt(tokens.first(n_indexed), 0); }));
        bytes    = (double) (live_bytes - before) / n_indexed;

        size_t next = n_indexed + N_EXTENSION;
        extend_ms   = std::min(extend_ms, milliseconds([&] { index.set_prompt(tokens.first(next), n_indexed); }));

        // a draft at every position, so that both answer the same questions
        const size_t n_drafts = tokens.size() - DEPTH - next;

        double total_ms = 0;
        size_t n_right  = 0;
        for (; next + DEPTH < tokens.size(); index.push(tokens[next++])) {
            std::vector<int32_t> draft;
            total_ms += milliseconds([&] { draft = index.draft(tokens.subspan(next - DEPTH, DEPTH)); });
            n_right += std::mismatch(draft.begin(), draft.end(), tokens.begin() + next).first - draft.begin();
        }
        draft_us = std::min(draft_us, 1000 * total_ms / n_drafts);
        accepted = (double) n_right / n_drafts;
    }
    std::printf(R"("%s": {"index_ms": %f, "bytes": %f, "extend_ms": %f, "draft_us": %f, "accepted": %f})", name,
                index_ms, bytes, extend_ms, draft_us, accepted);
}

}  // namespace

int main(int argc, char ** argv) {
    if (argc != 3) {
        std::fprintf(stderr, "usage: index TOKENS N_INDEXED\n");
        return 1;
    }
    std::ifstream        file(argv[1], std::ios::binary);
    std::vector<int32_t> tokens;
    for (int32_t token; file.read(reinterpret_cast<char *>(&token), sizeof(token));) {
        tokens.push_back(token);
    }

    std::printf("{");
    measure<ours>("suffix", tokens, std::stoul(argv[2]));
    std::printf(", ");
    measure<arctic>("Arctic", tokens, std::stoul(argv[2]));
    std::printf("}\n");
    return 0;
}
