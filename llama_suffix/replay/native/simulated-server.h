// Takes the steps that llama-server would take, and charges each by the cost profile.

#pragma once

#include "mtp-stand-in.h"
#include "passes.h"

#include <utility>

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

// A conversation, of which only the first `n_replies` are asked for.
struct job {
    const conversation * chat;
    const mtp_stand_in * mtp;
    size_t               n_replies;
};

class simulated_server {
    struct slot_state {
        const job * work    = nullptr;
        size_t      reply   = 0;
        size_t      request = 0;  // its place in request_ms

        token_list context;       // without the last token
        token_list draft;

        bool is_other    = false;
        bool is_restored = false;  // then the draft is its right tokens and the correction

        size_t next() const { return context.size() + 1; }

        size_t end() const { return work->chat->reply_bounds[2 * reply + 1]; }
    };

    const cost_profile & costs;
    const draft_limits   limits;
    simulated_clock &    clock;
    replay_drafter &     drafter;

    std::vector<slot_state> slots;

    pass last_pass = {};

    void draft_with_mtp(const std::vector<draft_request> & requests) {
        std::vector<size_t> asked;
        for (size_t i = 0; i < requests.size(); ++i) {
            if (!requests[i].is_taken) {
                asked.push_back(i);
            }
        }
        if (asked.empty()) {
            return;
        }

        if (!costs.has_confidence()) {
            clock.spend(costs.mtp_draft_ms);
        }
        const double call_ms = costs.mtp_call_ms(drafter.choose_head());
        do {
            if (costs.has_confidence()) {
                clock.spend(call_ms);
            }
            for (const size_t i : std::exchange(asked, {})) {
                auto &       slot  = slots[requests[i].slot];
                const size_t depth = slot.draft.size();

                auto [token, chance] =
                    slot.work->mtp->guess(std::min(slot.next() + depth, slot.end() - 1), depth, drafter);

                const bool goes_on = !costs.has_confidence() ||
                                     drafter.steer(i, token, costs.is_mtp_overconfident ? std::cbrt(chance) : chance);
                if (chance >= limits.p_min) {
                    slot.draft.push_back(token);
                    if (goes_on && slot.draft.size() < (size_t) limits.n_max) {
                        asked.push_back(i);
                    }
                }
            }
        } while (!asked.empty() && drafter.asks_again());
    }

    void make_drafts(const std::vector<int32_t> & busy) {
        std::vector<draft_request> requests;
        for (const int32_t id : busy) {
            if (auto & slot = slots[id]; !slot.is_restored) {
                requests.push_back({ id, &slot.context, slot.work->chat->tokens[slot.context.size()], &slot.draft });
            }
        }
        if (requests.empty()) {
            return;
        }

        drafter.draft(requests);
        if (costs.mtp_tokens > 0) {
            draft_with_mtp(requests);
        }
        drafter.lengthen();

        for (const auto & request : requests) {
            slots[request.slot].is_other = !request.is_taken;
            if (limits.exceeds_window(request.result->size())) {
                clock.spend(costs.checkpoint_ms);
            }
        }
    }

    void decode(const std::vector<int32_t> & busy) {
        std::vector<int32_t> sizes;
        for (const int32_t id : busy) {
            sizes.push_back(1 + (int32_t) slots[id].draft.size());
        }

        drafter.submitted();
        for (const pass & each : split_into_passes(sizes, limits.window)) {
            const bool is_switch = std::exchange(last_pass, each) != each;

            clock.spend_on_batch(each.n_tokens, costs.verify_ms(each.n_tokens) + is_switch * costs.switch_ms);
            n_switches += is_switch;
            n_passes++;
        }
        drafter.decoded(std::accumulate(sizes.begin(), sizes.end(), 0));
        n_steps++;
    }

    void verify(int32_t id) {
        auto &       slot   = slots[id];
        const auto & tokens = slot.work->chat->tokens;

        size_t n_right = slot.is_restored ? slot.draft.size() : 0;
        while (n_right < slot.draft.size() && slot.next() + n_right < slot.end() &&
               slot.draft[n_right] == tokens[slot.next() + n_right]) {
            n_right++;
        }

        slot.is_restored = limits.needs_restore(slot.draft.size(), n_right);
        if (slot.is_restored) {
            clock.spend(costs.restore_ms);
            slot.draft.resize(n_right + 1);
            return;
        }

        if (!std::exchange(slot.draft, {}).empty()) {
            drafter.accept(id, (int32_t) n_right, slot.is_other);
        }
        for (size_t n = 0; n <= n_right && slot.next() < slot.end(); ++n) {
            slot.context.push_back(tokens[slot.context.size()]);
            drafter.emit(id, tokens[slot.context.size()]);
        }
    }

    // A slot's client asks for the next reply of its conversation, or takes the next conversation.
    void keep_busy(int32_t id, const job *& waiting, const job * none) {
        for (auto & slot = slots[id]; slot.work == nullptr || slot.next() == slot.end();) {
            if (slot.work != nullptr) {
                drafter.end(id);
            }
            if (slot.work == nullptr || ++slot.reply == slot.work->n_replies) {
                waiting = std::find_if(waiting, none, [](const job & each) { return each.n_replies > 0; });
                slot    = { waiting == none ? nullptr : waiting++ };
                if (slot.work == nullptr) {
                    return;
                }
            }

            const conversation & chat = *slot.work->chat;

            slot.context.assign(chat.tokens.begin(), chat.tokens.begin() + chat.reply_bounds[2 * slot.reply]);
            slot.request = request_ms.size();
            request_ms.push_back(0.0);

            drafter.begin(id, slot.context, chat.is_sampled);
            drafter.emit(id, chat.tokens[slot.context.size()]);
        }
    }

  public:
    std::vector<double> request_ms;  // in the order in which they began; those of a step share its time

    size_t n_steps    = 0;
    size_t n_passes   = 0;
    size_t n_switches = 0;

    simulated_server(const cost_profile & costs,
                     const draft_limits & limits,
                     simulated_clock &    clock,
                     replay_drafter &     drafter,
                     int32_t              n_slots) :
        costs(costs),
        limits(limits),
        clock(clock),
        drafter(drafter),
        slots(n_slots) {}

    void serve(const std::vector<job> & jobs) {
        for (const job * waiting = jobs.data();;) {
            std::vector<int32_t> busy;
            for (int32_t id = 0; id < (int32_t) slots.size(); ++id) {
                keep_busy(id, waiting, jobs.data() + jobs.size());
                if (slots[id].work != nullptr) {
                    busy.push_back(id);
                }
            }
            if (busy.empty()) {
                return;
            }

            const double before = clock.true_ms;

            make_drafts(busy);
            decode(busy);
            for (const int32_t id : busy) {
                verify(id);
            }
            for (const int32_t id : busy) {
                request_ms[slots[id].request] += (clock.true_ms - before) / busy.size();
            }
        }
    }
};
