// The drafter of the work tree, behind the calls that its adapter makes in the server.

#include "drafters.h"
#include "suffix-drafter.h"

#include <algorithm>
#include <iostream>

// A project may still carry the series of an earlier release. The first neither steers MTP nor knows of sampling.
#if __has_include("suffix-arbiter.h")
#    define CAN_STEER
#endif
#if __has_include("suffix-chain.h")
#    define PLANS_SLOTS_TOGETHER
#endif
#if __has_include("draft-head-rows.h")
#    include "draft-head-rows.h"
#    define HAS_SHORT_HEAD
#endif

namespace {

struct suffix_drafter : replay_drafter {
    common_suffix_drafter drafter;
    common_suffix_request limits;

    std::vector<common_suffix_request> requests;

    suffix_drafter(const common_params_speculative_suffix & params, const common_suffix_host & host) :
        drafter(params, host) {
        limits.n_max = INT32_MAX;
    }

#ifdef CAN_STEER
    void begin(int32_t slot, const token_list & prompt, bool is_sampled) override {
        drafter.begin(slot, prompt, is_sampled);
    }

    bool has_taken(const draft_request & request) const { return drafter.is_decided(request.slot); }
#else
    void begin(int32_t slot, const token_list & prompt, bool /*is_sampled*/) override { drafter.begin(slot, prompt); }

    bool has_taken(const draft_request & request) const { return !request.result->empty(); }
#endif

#if defined(PLANS_SLOTS_TOGETHER)
    bool steer(size_t request, int32_t & token, float confidence) override {
        if (limits.n_calls_max > 0) {
            token = drafter.steer(requests[request].slot, token, confidence);
        }
        return true;
    }

    bool asks_again() override { return limits.n_calls_max == 0 || drafter.asks_again(); }

    void lengthen() override { drafter.lengthen(); }
#else
#    ifdef CAN_STEER
    bool steer(size_t request, int32_t & token, float confidence) override {
        return limits.n_calls_max == 0 || drafter.steer(requests[request], token, confidence);
    }
#    endif

    void lengthen() override { drafter.lengthen(requests); }
#endif

    void draft(std::vector<draft_request> & wanted) override {
        requests.assign(wanted.size(), limits);
        for (size_t i = 0; i < wanted.size(); ++i) {
            requests[i].slot    = wanted[i].slot;
            requests[i].context = wanted[i].context;
            requests[i].last    = wanted[i].last;
            requests[i].result  = wanted[i].result;
        }
        drafter.draft(requests);
        for (auto & request : wanted) {
            request.is_taken = has_taken(request);
        }
    }

    void submitted() override { drafter.submitted(); }

    void decoded(int32_t n_tokens) override { drafter.decoded(n_tokens); }

    void emit(int32_t slot, int32_t token) override { drafter.emit(slot, token); }

    void end(int32_t slot) override { drafter.end(slot); }

    std::string statistics() const override { return drafter.statistics(); }
};

#ifdef HAS_SHORT_HEAD
struct suffix_drafter_with_head : suffix_drafter {
    // The recent rows are F16, about twice the size of rows in Q8_0.
    static constexpr double RECENT_ROW_COST = 2.0;

    common_draft_head_rows   rows;
    std::function<int64_t()> now_us;

    int32_t n_parts = common_draft_head_rows::WHOLE;

    suffix_drafter_with_head(const common_params_speculative_suffix & params,
                             const common_suffix_host &               host,
                             const suffix_setup &                     setup) :
        suffix_drafter(params, host),
        rows(setup.n_vocab,
             setup.head_percent < 0 ? common_draft_head_rows::USUAL_PERCENT : setup.head_percent,
             setup.n_slots),
        now_us(setup.now_us) {
        rows.costs = { (float) setup.call_ms(row_share(1)), (float) setup.call_ms(row_share(rows.N_PARTS)),
                       (float) setup.call_ms(1.0) };
    }

    double row_share(int32_t n) const {
        return n == rows.WHOLE ? 1.0 : (n * rows.n_part_rows + RECENT_ROW_COST * rows.n_recent_used()) / rows.n_vocab;
    }

    void begin(int32_t slot, const token_list & prompt, bool is_sampled) override {
        suffix_drafter::begin(slot, prompt, is_sampled);
        rows.begin(slot, prompt);
    }

    double choose_head() override {
        for (const auto & request : requests) {
            if (!drafter.is_decided(request.slot)) {
                rows.follow(request.slot, *request.context, request.last, now_us());
            }
        }
        n_parts = rows.n_parts();
        return row_share(n_parts);
    }

    // A rehearsal renames its tokens to ids beyond the vocabulary.
    bool head_has(int32_t token) const override { return token >= rows.n_vocab || rows.contains(token, n_parts); }
};
#endif

}  // namespace

std::unique_ptr<replay_drafter> make_suffix(const suffix_setup & setup,
                                            int32_t              wanted_window,
                                            int32_t &            window,
                                            int32_t &            mtp_n_max) {
    common_params_speculative_suffix params;
    params.policy = setup.policy;
    params.cache  = setup.has_cache;
    if (window >= 0) {
#ifdef KNOWS_THE_SERVER
        window = std::max(window, common_suffix_window(wanted_window, COMMON_SUFFIX_CAN_REPLAY));
#else
        window = std::max(window, wanted_window < 0 ? params.window : wanted_window);
#endif
    }

    common_suffix_host host;
#ifdef KNOWS_THE_SERVER
    host.n_fallback_max   = mtp_n_max;
    host.is_window_strict = IS_WINDOW_STRICT;
#else
    host.has_fallback = mtp_n_max > 0;
#endif
#ifdef PLANS_SLOTS_TOGETHER
    host.split = window < 0 ? common_suffix_split::NEVER : common_suffix_split::AT_LENGTHS;
#endif
    host.n_slots = setup.n_slots;
    host.window  = window;
    host.n_vocab = setup.n_vocab;
    host.is_end  = [end = setup.end_token](int32_t token) {
        return token == end;
    };
    host.warn = [](const std::string & message) {
        std::cerr << message << "\n";
    };
    host.now_us = setup.now_us;

    auto result = std::make_unique<suffix_drafter>(params, host);
#ifdef CAN_STEER
    if (setup.has_confidence && params.policy == "cost") {
#    ifdef HAS_SHORT_HEAD
        if (setup.head_percent < 100) {
            result = std::make_unique<suffix_drafter_with_head>(params, host, setup);
        }
#    endif
        result->limits.n_calls_max = mtp_n_max = params.n_max;
    }
#endif
    return result;
}
