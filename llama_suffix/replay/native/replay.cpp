// Runs tokenized conversations through a drafter and charges each step by a cost profile.
//
// usage: replay TRACE key=value...     prints one JSON object
//        replay --passes WINDOW N...   prints the size of each pass, for a batch whose slots have N tokens

#include "simulated-server.h"

#include <deque>
#include <iostream>
#include <numeric>

namespace {

constexpr size_t REHEARSAL_TOKENS = 20000;

// Tuned stock is the best of all combinations of these.
const std::vector<int32_t> TUNED_N_MAX   = { 3, 4, 5, 7, 10, 15 };
const std::vector<int32_t> SHARED_N_MAX  = { 1, 2, 3, 4, 5, 7, 10, 15 };  // where slots share a batch
const std::vector<double>  TUNED_P_MIN   = { 0.0, 0.3, 0.5, 0.7 };
const std::vector<int32_t> TUNED_N_MATCH = { 8, 16, 24 };

struct outcome {
    std::vector<double> request_ms;

    size_t      n_steps;
    size_t      n_passes;
    size_t      n_switches;
    std::string statistics;
    std::string flags = "";

    double total_ms() const { return std::accumulate(request_ms.begin(), request_ms.end(), 0.0); }
};

class experiment {
    const settings &   args;
    const trace        input;
    const cost_profile costs;
    const uint64_t     seed;
    const bool         misled;
    const int32_t      n_slots;

    std::vector<mtp_stand_in> mtp;  // for each conversation

    simulated_clock new_clock() const { return { { 2 * seed + 1 }, args.number("noise"), args.number("stall_ms") }; }

    draft_limits limits_of_the_profile() const { return { costs.mtp_tokens, 0.0, costs.window }; }

    // Serves the beginning of the trace with every token renamed, which teaches a drafter all but the text itself.
    void rehearse(simulated_server server) const {
        random_source random{ ~seed };

        std::deque<conversation> chats;
        std::deque<mtp_stand_in> stand_ins;
        std::vector<job>         jobs;

        for (size_t n_generated = 0; n_generated <= REHEARSAL_TOKENS && chats.size() < mtp.size();) {
            auto & chat = chats.emplace_back(input.conversations[chats.size()]);
            for (auto & token : chat.tokens) {
                token += token == input.end_token ? 0 : input.n_vocab;
            }

            size_t n_replies = 0;
            for (; n_replies < chat.n_replies() && n_generated <= REHEARSAL_TOKENS; ++n_replies) {
                n_generated += chat.reply_bounds[2 * n_replies + 1] - chat.reply_bounds[2 * n_replies];
            }
            stand_ins.emplace_back(chat.tokens, 2 * input.n_vocab, costs, misled, random);
            jobs.push_back({ &chat, &stand_ins.back(), n_replies });
        }
        server.serve(jobs);
    }

    outcome serve(replay_drafter & drafter, const draft_limits & limits, simulated_clock & clock) const {
        simulated_server server(costs, limits, clock, drafter, n_slots);
        if (args.number("rehearsed") != 0) {
            rehearse(server);
        }

        std::vector<job> jobs;
        for (size_t i = 0; i < mtp.size(); ++i) {
            jobs.push_back({ &input.conversations[i], &mtp[i], input.conversations[i].n_replies() });
        }

        server.serve(jobs);
        return { server.request_ms, server.n_steps, server.n_passes, server.n_switches, drafter.statistics() };
    }

    outcome stock(std::unique_ptr<replay_drafter> drafter, const draft_limits & limits) const {
        auto clock = new_clock();
        return serve(*drafter, limits, clock);
    }

    outcome suffix() const {
        auto clock  = new_clock();
        auto limits = limits_of_the_profile();

        const suffix_setup setup{ args.text("policy"),
                                  n_slots,
                                  input.n_vocab,
                                  input.end_token,
                                  args.number("cache") != 0,
                                  costs.has_confidence(),
                                  (int32_t) args.number("head_percent"),
                                  [&clock]() { return (int64_t) (1000.0 * clock.seen_ms); },
                                  [this](double row_share) {
                                      return costs.mtp_call_ms(row_share);
                                  } };

        const auto drafter = make_suffix(setup, (int32_t) args.number("suffix_window"), limits.window, limits.n_max);
        return serve(*drafter, limits, clock);
    }

    const std::vector<int32_t> & tunable_lengths() const { return n_slots > 1 ? SHARED_N_MAX : TUNED_N_MAX; }

    // MTP's length and confidence can be tuned only where the profile says what they change.
    std::vector<draft_limits> tunable_limits() const {
        if (!costs.has_confidence()) {
            return { limits_of_the_profile() };
        }
        std::vector<draft_limits> all;
        for (const int32_t n_max : tunable_lengths()) {
            for (const double p_min : TUNED_P_MIN) {
                all.push_back({ n_max, p_min, costs.window < 0 ? -1 : n_max });
            }
        }
        return all;
    }

    std::string flags_of(const draft_limits & limits, bool has_ngram_mod, std::optional<ngram_mod_flags> ngram) const {
        const bool has_mtp = costs.mtp_tokens > 0;

        std::ostringstream flags;
        flags << "--spec-type "
              << (!has_ngram_mod ? "" :
                  has_mtp        ? "ngram-mod," :
                                   "ngram-mod")
              << (has_mtp       ? "draft-mtp" :
                  has_ngram_mod ? "" :
                                  "none");
        if (has_mtp) {
            flags << " --spec-draft-n-max " << limits.n_max << " --spec-draft-p-min " << limits.p_min;
        }
        if (ngram) {
            flags << " --spec-ngram-mod-n-match " << ngram->n_match << " --spec-ngram-mod-n-min " << ngram->n_draft
                  << " --spec-ngram-mod-n-max " << ngram->n_draft;
        }
        return flags.str();
    }

    outcome tuned_stock() const {
        std::optional<outcome> best;

        const auto attempt = [&](const draft_limits & limits, bool has_ngram_mod,
                                 std::optional<ngram_mod_flags> ngram) {
            auto result =
                stock(has_ngram_mod ? make_ngram_mod(n_slots, ngram) : std::make_unique<replay_drafter>(), limits);
            if (!best || result.total_ms() < best->total_ms()) {
                result.flags = flags_of(limits, has_ngram_mod, ngram);
                best         = std::move(result);
            }
        };
        for (const auto & limits : tunable_limits()) {
            attempt(limits, false, {});
            attempt(limits, true, {});
            for (const int32_t n_draft :
                 costs.has_confidence() ? std::vector<int32_t>{ limits.n_max } : tunable_lengths()) {
                for (const int32_t n_match : TUNED_N_MATCH) {
                    attempt(limits, true, ngram_mod_flags{ n_match, n_draft });
                }
            }
        }
        return *best;
    }

  public:
    experiment(const std::string & path, const settings & args) :
        args(args),
        input(path),
        costs(args),
        seed((uint64_t) args.number("seed")),
        misled(args.number("misled") != 0),
        n_slots((int32_t) args.number("slots")) {
        random_source random{ 2 * seed };
        for (const auto & each : input.conversations) {
            mtp.emplace_back(each.tokens, input.n_vocab, costs, misled, random);
        }
    }

    outcome run() const {
        const std::string & name = args.text("drafter");
        if (name == "suffix") {
            return suffix();
        }
        if (name == "tuned-stock") {
            return tuned_stock();
        }
        return stock(name == "ngram-mod" ? make_ngram_mod(n_slots) : std::make_unique<replay_drafter>(),
                     limits_of_the_profile());
    }
};

void print(const outcome & result) {
    std::cout.precision(10);
    std::cout << "{\"request_ms\":[";
    const char * separator = "";
    for (const double ms : result.request_ms) {
        std::cout << separator << ms;
        separator = ",";
    }
    std::cout << "],\"steps\":" << result.n_steps << ",\"passes\":" << result.n_passes
              << ",\"switches\":" << result.n_switches << ",\"flags\":\"" << result.flags
              << "\",\"statistics\":" << result.statistics << "}\n";
}

void print_passes(const std::vector<std::string> & numbers) {
    std::vector<int32_t> sizes;
    for (size_t i = 1; i < numbers.size(); ++i) {
        sizes.push_back(std::stoi(numbers[i]));
    }
    for (const pass & each : split_into_passes(sizes, std::stoi(numbers[0]))) {
        std::cout << each.n_tokens << ' ';
    }
    std::cout << '\n';
}

}  // namespace

int main(int argc, char ** argv) {
    try {
        if (argc < 3) {
            throw std::invalid_argument("usage: replay TRACE key=value...");
        }
        if (argv[1] == std::string("--passes")) {
            print_passes({ argv + 2, argv + argc });
            return 0;
        }
        settings args;
        for (int i = 2; i < argc; ++i) {
            const std::string argument = argv[i];
            const size_t      equals   = argument.find('=');

            args.values[argument.substr(0, equals)] = argument.substr(equals + 1);
        }
        print(experiment(argv[1], args).run());
        return 0;
    } catch (const std::exception & e) {
        std::cerr << e.what() << "\n";
        return 1;
    }
}
