// The drafter of the work tree, behind the calls that its adapter makes in the server.

#include "drafters.h"
#include "suffix-drafter.h"

#include <algorithm>
#include <iostream>

// A project may still carry the series of the first release, which neither steers MTP nor knows of sampling.
#if __has_include("suffix-arbiter.h")
#    define CAN_STEER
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

}  // namespace

std::unique_ptr<replay_drafter> make_suffix(const suffix_setup &       setup,
                                            int32_t                    wanted_window,
                                            int32_t &                  window,
                                            [[maybe_unused]] int32_t & mtp_n_max) {
    common_params_speculative_suffix params;
    params.policy = setup.policy;
    if (window >= 0) {
        window = std::max(window, wanted_window < 0 ? params.window : wanted_window);
    }

    common_suffix_host host;
    host.has_fallback = setup.has_mtp;
    host.window       = window;
    host.n_vocab      = setup.n_vocab;
    host.is_end       = [end = setup.end_token](int32_t token) {
        return token == end;
    };
    host.warn = [](const std::string & message) {
        std::cerr << message << "\n";
    };
    host.now_us = setup.now_us;

    auto result = std::make_unique<suffix_drafter>(params, host);
#ifdef CAN_STEER
    if (setup.has_confidence && params.policy == "cost") {
        result->request.n_calls_max = mtp_n_max = params.n_max;
    }
#endif
    return result;
}
