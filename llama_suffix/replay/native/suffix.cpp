// The drafter of the work tree, behind the calls that its adapter makes in the server.

#include "drafters.h"
#include "suffix-drafter.h"

#include <algorithm>
#include <iostream>

// A project may still carry the series of an earlier release. The first neither steers MTP nor knows of sampling.
#if __has_include("suffix-arbiter.h")
#    define CAN_STEER
#endif
#if __has_include("draft-head-rows.h")
#    include "draft-head-rows.h"
#    define HAS_SHORT_HEAD
#endif

namespace {

struct suffix_drafter : replay_drafter {
    common_suffix_drafter drafter;
    common_suffix_request request;

    suffix_drafter(const common_params_speculative_suffix & params, const common_suffix_host & host) :
        drafter(params, host) {
        request.n_max = INT32_MAX;
    }

#ifdef CAN_STEER
    void begin(const token_list & prompt, bool is_sampled) override { drafter.begin(0, prompt, is_sampled); }

    bool steer(int32_t & token, float confidence) override {
        return request.n_calls_max == 0 || drafter.steer(request, token, confidence);
    }

    bool has_taken_step() const { return drafter.is_decided(0); }
#else
    void begin(const token_list & prompt, bool /*is_sampled*/) override { drafter.begin(0, prompt); }

    bool has_taken_step() const { return !request.result->empty(); }
#endif

    bool draft(const token_list & context, int32_t last, token_list & result) override {
        request.context = &context;
        request.last    = last;
        request.result  = &result;
        drafter.draft({ request });
        return has_taken_step();
    }

    void lengthen() override { drafter.lengthen({ request }); }

    void submitted() override { drafter.submitted(); }

    void decoded(int32_t n_tokens) override { drafter.decoded(n_tokens); }

    void emit(int32_t token) override { drafter.emit(0, token); }

    void end() override { drafter.end(0); }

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
        rows(setup.n_vocab, setup.head_percent < 0 ? common_draft_head_rows::USUAL_PERCENT : setup.head_percent, 1),
        now_us(setup.now_us) {
        rows.costs = { (float) setup.call_ms(row_share(1)), (float) setup.call_ms(row_share(rows.N_PARTS)),
                       (float) setup.call_ms(1.0) };
    }

    double row_share(int32_t n) const {
        return n == rows.WHOLE ? 1.0 : (n * rows.n_part_rows + RECENT_ROW_COST * rows.n_recent_used()) / rows.n_vocab;
    }

    void begin(const token_list & prompt, bool is_sampled) override {
        suffix_drafter::begin(prompt, is_sampled);
        rows.begin(0, prompt);
    }

    double choose_head() override {
        rows.follow(0, *request.context, request.last, now_us());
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
        window = std::max(window, wanted_window < 0 ? params.window : wanted_window);
    }

    common_suffix_host host;
#ifdef KNOWS_THE_SERVER
    host.n_fallback_max   = mtp_n_max;
    host.is_window_strict = IS_WINDOW_STRICT;
#else
    host.has_fallback = mtp_n_max > 0;
#endif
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
        result->request.n_calls_max = mtp_n_max = params.n_max;
    }
#endif
    return result;
}
