// Takes the steps that llama-server would take, and charges each by the cost profile.

#pragma once

#include "mtp-stand-in.h"

// Keeps the true time, and the disturbed time that is all a drafter gets to see.
struct simulated_clock {
    random_source random;

    double noise;
    double stall_ms;

    double true_ms = 0.0;
    double seen_ms = 0.0;

    std::set<int32_t> compiled_sizes = {};

    void spend(double ms) {
        true_ms += ms;
        seen_ms += ms * std::exp(noise * random.normal());
    }

    void spend_on_batch(int32_t n_batch, double ms) {
        spend(ms);
        if (compiled_sizes.insert(n_batch).second) {
            true_ms += stall_ms;
            seen_ms += stall_ms;
        }
    }
};

// The flags that limit MTP's draft, and how many drafted tokens can be taken back for free: -1 for any number.
struct draft_limits {
    int32_t n_max;
    double  p_min;
    int32_t window;

    bool exceeds_window(size_t n_tokens) const { return window >= 0 && n_tokens > (size_t) window; }

    bool needs_restore(size_t n_drafted, size_t n_right) const {
        return n_right < n_drafted && exceeds_window(IS_WINDOW_STRICT ? n_drafted : n_drafted - n_right);
    }
};

struct simulated_server {
    const cost_profile & costs;
    const draft_limits   limits;
    simulated_clock &    clock;
    replay_drafter &     drafter;

    size_t n_steps = 0;

    void decode(size_t n_batch) {
        drafter.submitted();
        clock.spend_on_batch((int32_t) n_batch, costs.verify_ms((int32_t) n_batch));
        drafter.decoded((int32_t) n_batch);
    }

    void draft_with_mtp(const mtp_stand_in & mtp, size_t next, size_t end, token_list & draft) {
        if (!costs.has_confidence()) {
            clock.spend(costs.mtp_draft_ms);
        }
        const double call_ms = costs.mtp_call_ms(drafter.choose_head());
        for (bool goes_on = true; goes_on && draft.size() < (size_t) limits.n_max;) {
            auto [token, confidence] = mtp.guess(std::min(next + draft.size(), end - 1), draft.size(), drafter);
            if (costs.has_confidence()) {
                clock.spend(call_ms);
                goes_on = drafter.steer(token, costs.is_mtp_overconfident ? std::cbrt(confidence) : confidence);
            }
            if (confidence < limits.p_min) {
                return;
            }
            draft.push_back(token);
        }
    }

    // Returns how many tokens the step yields. The reply goes on at tokens[next] and stops before tokens[end].
    size_t step(const token_list & context, const token_list & tokens, const mtp_stand_in & mtp, size_t end) {
        const size_t next = context.size() + 1;

        token_list draft;

        const bool is_other = !drafter.draft(context, tokens[next - 1], draft);
        if (is_other && costs.mtp_tokens > 0) {
            draft_with_mtp(mtp, next, end, draft);
        }
        drafter.lengthen();

        size_t n_right = 0;
        while (n_right < draft.size() && next + n_right < end && draft[n_right] == tokens[next + n_right]) {
            n_right++;
        }

        if (limits.exceeds_window(draft.size())) {
            clock.spend(costs.checkpoint_ms);
        }
        decode(draft.size() + 1);

        if (limits.needs_restore(draft.size(), n_right)) {
            clock.spend(costs.restore_ms);
            decode(n_right + 2);
            n_right++;  // the server counts the correction as accepted
        }
        if (!draft.empty()) {
            drafter.accept((int32_t) n_right, is_other);
        }

        n_steps++;
        return std::min(n_right + 1, end - next);
    }

    // The conversation's reply number `index`. Returns the time that it took.
    double reply(const conversation & chat, const mtp_stand_in & mtp, size_t index) {
        const size_t begin = chat.reply_bounds[2 * index], end = chat.reply_bounds[2 * index + 1];
        const double before = clock.true_ms;

        token_list context(chat.tokens.begin(), chat.tokens.begin() + begin);

        drafter.begin(context, chat.is_sampled);
        drafter.emit(chat.tokens[begin]);
        while (context.size() + 1 < end) {
            for (size_t n = step(context, chat.tokens, mtp, end); n > 0; --n) {
                context.push_back(chat.tokens[context.size()]);
                drafter.emit(chat.tokens[context.size()]);
            }
        }
        drafter.end();
        return clock.true_ms - before;
    }
};
