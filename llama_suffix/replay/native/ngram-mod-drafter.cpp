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

    ngram_mod_drafter(const common_params_speculative & params, int32_t n_slots) : impl(params, n_slots) {}

    void begin(int32_t slot, const token_list & prompt, bool /*is_sampled*/) override { impl.begin(slot, prompt); }

    void draft(std::vector<draft_request> & requests) override {
        common_speculative_draft_params_vec params(impl.n_seq);
        for (const auto & request : requests) {
            params[request.slot].drafting = true;
            params[request.slot].id_last  = request.last;
            params[request.slot].prompt   = request.context;
            params[request.slot].result   = request.result;
        }
        impl.draft(params);
        for (auto & request : requests) {
            request.is_taken = !request.result->empty();
        }
    }

    void accept(int32_t slot, int32_t n_accepted, bool is_other) override {
        impl.accept(slot, (uint16_t) n_accepted, is_other);
    }
};

}  // namespace

std::unique_ptr<replay_drafter> make_ngram_mod(int32_t n_slots, std::optional<ngram_mod_flags> flags) {
    common_params_speculative params;
    if (flags) {
        params.ngram_mod.n_match = flags->n_match;
        params.ngram_mod.n_min = params.ngram_mod.n_max = flags->n_draft;
    }
    return std::make_unique<ngram_mod_drafter>(params, n_slots);
}
