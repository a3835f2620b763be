#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

// Whether the pinned server restores a draft that is longer than the window after any rejection, or only after a deep
// one. The series of earlier releases fit only servers of the second kind.
#if __has_include("suffix-server.h")
#    include "suffix-server.h"
#    define KNOWS_THE_SERVER
constexpr bool IS_WINDOW_STRICT = COMMON_SUFFIX_IS_WINDOW_STRICT;
#else
constexpr bool IS_WINDOW_STRICT = false;
#endif

using token_list = std::vector<int32_t>;

// A slot that needs a draft.
struct draft_request {
    int32_t            slot;
    const token_list * context;  // without the last token
    int32_t            last;
    token_list *       result;

    bool is_taken = false;  // by the drafter under test; if not, MTP drafts
};

// A drafter under test, driven by the calls that llama-server makes, in their order.
struct replay_drafter {
    virtual ~replay_drafter() = default;

    virtual void begin(int32_t /*slot*/, const token_list & /*prompt*/, bool /*is_sampled*/) {}

    virtual void draft(std::vector<draft_request> & /*requests*/) {}

    // MTP is about to draft. Returns the size of its head, as a share of the output matrix.
    virtual double choose_head() { return 1.0; }

    virtual bool head_has(int32_t /*token*/) const { return true; }

    // MTP is about to append this token to the result of a request. Returns whether it is to go on there.
    virtual bool steer(size_t /*request*/, int32_t & /*token*/, float /*confidence*/) { return true; }

    // After a call of MTP, which has a token for each request.
    virtual bool asks_again() { return true; }

    virtual void lengthen() {}

    virtual void submitted() {}

    virtual void decoded(int32_t /*n_tokens*/) {}

    virtual void accept(int32_t /*slot*/, int32_t /*n_accepted*/, bool /*is_other*/) {}

    virtual void emit(int32_t /*slot*/, int32_t /*token*/) {}

    virtual void end(int32_t /*slot*/) {}

    virtual std::string statistics() const { return "null"; }
};

struct ngram_mod_flags {
    int32_t n_match;
    int32_t n_draft;
};

// Upstream's ngram-mod, with these flags or its defaults.
std::unique_ptr<replay_drafter> make_ngram_mod(int32_t n_slots, std::optional<ngram_mod_flags> flags = {});

struct suffix_setup {
    std::string policy;

    int32_t n_slots;
    int32_t n_vocab;
    int32_t end_token;
    bool    has_cache;
    bool    has_confidence;
    int32_t head_percent;  // negative for the server's default

    std::function<int64_t()> now_us;

    std::function<double(double)> call_ms;  // of MTP by the size of its head, which the server times at start
};

// The server's own drafter. It raises the two limits as it does there; a negative `wanted_window` is its default.
std::unique_ptr<replay_drafter> make_suffix(const suffix_setup & setup,
                                            int32_t              wanted_window,
                                            int32_t &            window,
                                            int32_t &            mtp_n_max);
