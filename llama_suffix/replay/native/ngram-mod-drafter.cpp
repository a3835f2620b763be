// Upstream's drafter is private to speculative.cpp, which needs all of libllama. So its two structs are cut out of
// that file into upstream-ngram-mod.inc when this program is built, and compiled unchanged.

#include "drafters.h"
#include "ngram-mod.h"
#include "speculative.h"

#include <cassert>
#include <cstdlib>

#define SPC_DBG(...)
#define SPC_TRC(...)
#define SPC_INF(...)
#define SPC_WRN(...)

using common_speculative_draft_params_vec = std::vector<common_speculative_draft_params>;

#include "upstream-ngram-mod.inc"

namespace {

struct ngram_mod_drafter : replay_drafter {
    common_speculative_impl_ngram_mod impl;

    explicit ngram_mod_drafter(const common_params_speculative & params) : impl(params, 1) {}

    void begin(const token_list & prompt, bool /*is_sampled*/) override { impl.begin(0, prompt); }

    bool draft(const token_list & context, int32_t last, token_list & result) override {
        common_speculative_draft_params_vec params(1);

        params[0].drafting = true;
        params[0].id_last  = last;
        params[0].prompt   = &context;
        params[0].result   = &result;
        impl.draft(params);
        return !result.empty();
    }

    void accept(int32_t n_accepted, bool is_other) override { impl.accept(0, (uint16_t) n_accepted, is_other); }
};

}  // namespace

std::unique_ptr<replay_drafter> make_ngram_mod(std::optional<ngram_mod_flags> flags) {
    common_params_speculative params;
    if (flags) {
        params.ngram_mod.n_match = flags->n_match;
        params.ngram_mod.n_min = params.ngram_mod.n_max = flags->n_draft;
    }
    return std::make_unique<ngram_mod_drafter>(params);
}
