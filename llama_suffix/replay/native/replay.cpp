// Runs tokenized conversations through a drafter and charges each step by a cost profile.
//
// usage: replay TRACE key=value...
//
// The trace is whitespace-separated integers: format version, vocabulary size, end token, number of conversations;
// then for each conversation a counted list of tokens and a counted list of the begins and ends of its replies.
// The result is one JSON object on stdout.

#include "drafters.h"
#include "suffix-drafter.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <sstream>

namespace {

constexpr int TRACE_VERSION = 1;

constexpr size_t REHEARSAL_TOKENS = 20000;

// How often the stand-in for MTP is right, on text whose 4-gram occurred earlier in the conversation and on new text.
constexpr double MTP_RIGHT_REPEATED = 0.98;
constexpr double MTP_RIGHT_NEW      = 0.72;

struct settings {
    std::map<std::string, std::string> values;

    const std::string & text(const std::string & key) const {
        const auto found = values.find(key);
        if (found == values.end()) {
            throw std::invalid_argument("missing argument " + key + "=");
        }
        return found->second;
    }

    double number(const std::string & key) const { return std::stod(text(key)); }
};

// The same numbers with every standard library, which <random>'s distributions do not promise.
struct random_source {
    uint64_t state;

    double uniform() {
        uint64_t z = state += 0x9e3779b97f4a7c15ULL;
        z          = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
        z          = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
        return ((z ^ (z >> 31)) >> 11) / 9007199254740992.0;
    }

    double normal() {
        const double radius = std::sqrt(-2.0 * std::log(1.0 - uniform()));
        return radius * std::cos(6.283185307179586 * uniform());
    }
};

struct conversation {
    token_list tokens;
    token_list reply_bounds;
};

struct trace {
    int32_t n_vocab   = 0;
    int32_t end_token = 0;

    std::vector<conversation> conversations;

    explicit trace(const std::string & path) {
        std::ifstream file(common_suffix_path(path));

        int    version = 0;
        size_t count   = 0;
        file >> version >> n_vocab >> end_token >> count;
        conversations.resize(version == TRACE_VERSION ? count : 0);
        for (auto & each : conversations) {
            for (auto * list : { &each.tokens, &each.reply_bounds }) {
                file >> count;
                list->resize(count);
                for (auto & value : *list) {
                    file >> value;
                }
            }
        }
        if (!file || version != TRACE_VERSION) {
            throw std::runtime_error(path + " is not a tokenized trace of this version");
        }
    }
};

struct cost_profile {
    std::map<int32_t, double> verify;

    int32_t mtp_tokens;
    int32_t window;
    double  mtp_draft_ms;
    double  checkpoint_ms;
    double  restore_ms;

    explicit cost_profile(const settings & args) :
        mtp_tokens((int32_t) args.number("mtp_tokens")),
        window((int32_t) args.number("window")),
        mtp_draft_ms(args.number("mtp_draft_ms")),
        checkpoint_ms(args.number("checkpoint_ms")),
        restore_ms(args.number("restore_ms")) {
        std::istringstream points(args.text("verify_ms"));

        int32_t n_batch;
        double  ms;
        for (char separator; points >> n_batch >> separator >> ms; points >> separator) {
            verify[n_batch] = ms;
        }
        if (verify.size() < 2) {
            throw std::invalid_argument("verify_ms needs two points");
        }
    }

    // Linear between points; past the last one the last slope goes on, but never downwards.
    double verify_ms(int32_t n_batch) const {
        auto upper = verify.lower_bound(n_batch);
        upper      = upper == verify.end() ? std::prev(upper) : upper == verify.begin() ? std::next(upper) : upper;

        const auto   lower = std::prev(upper);
        const double slope = (upper->second - lower->second) / (upper->first - lower->first);
        return upper->second + (n_batch > upper->first ? std::max(slope, 0.0) : slope) * (n_batch - upper->first);
    }

    bool exceeds_window(size_t n_tokens) const { return window >= 0 && n_tokens > (size_t) window; }
};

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
            seen_ms += stall_ms;
        }
    }
};

// The guess of the stand-in at each position. A wrong one is another token of the conversation, or with `misled` the
// one that followed the same two tokens last time: a mistake that a drafter which copies would make too.
token_list mtp_guesses(const token_list & tokens, int32_t n_vocab, bool misled, random_source & random) {
    std::set<std::array<int32_t, 4>>               seen;
    std::map<std::pair<int32_t, int32_t>, int32_t> followers;

    token_list guesses = tokens;
    for (size_t i = 3; i < tokens.size(); ++i) {
        const bool is_repeated = !seen.insert({ tokens[i - 3], tokens[i - 2], tokens[i - 1], tokens[i] }).second;
        const bool is_right    = random.uniform() < (is_repeated ? MTP_RIGHT_REPEATED : MTP_RIGHT_NEW);

        int32_t   wrong    = tokens[(size_t) (random.uniform() * i)];
        int32_t & follower = followers.try_emplace({ tokens[i - 2], tokens[i - 1] }, tokens[i]).first->second;
        if (misled && follower != tokens[i]) {
            wrong = follower;
        }
        follower = tokens[i];

        if (!is_right) {
            guesses[i] = wrong != tokens[i] ? wrong : (wrong + 1) % n_vocab;
        }
    }
    return guesses;
}

struct suffix_drafter : replay_drafter {
    common_suffix_drafter drafter;

    suffix_drafter(const common_params_speculative_suffix & params, const common_suffix_host & host) :
        drafter(params, host) {}

    void begin(const token_list & prompt) override { drafter.begin(0, prompt); }

    void draft(const token_list & context, int32_t last, token_list & result) override {
        drafter.draft({ { 0, INT32_MAX, &context, last, &result } });
    }

    void lengthen(const token_list & context, int32_t last, token_list & result) override {
        drafter.lengthen({ { 0, INT32_MAX, &context, last, &result } });
    }

    void submitted() override { drafter.submitted(); }

    void decoded(int32_t n_tokens) override { drafter.decoded(n_tokens); }

    void emit(int32_t token) override { drafter.emit(0, token); }

    void end() override { drafter.end(0); }

    std::string statistics() const override { return drafter.statistics(); }
};

std::unique_ptr<replay_drafter> make_drafter(const settings &        args,
                                             const trace &           input,
                                             cost_profile &          costs,
                                             const simulated_clock & clock) {
    const std::string & name = args.text("drafter");
    if (name == "baseline") {
        return std::make_unique<replay_drafter>();
    }
    if (name == "ngram-mod") {
        return make_ngram_mod();
    }

    common_params_speculative_suffix params;
    params.policy = args.text("policy");
    if (costs.window >= 0) {
        costs.window = std::max(costs.window, params.window);
    }

    common_suffix_host host;
    host.has_fallback = costs.mtp_tokens > 0;
    host.window       = costs.window;
    host.n_vocab      = input.n_vocab;
    host.is_end       = [&input](int32_t token) { return token == input.end_token; };
    host.warn         = [](const std::string & message) { std::cerr << message << "\n"; };
    host.now_us       = [&clock]() { return (int64_t) (1000.0 * clock.seen_ms); };
    return std::make_unique<suffix_drafter>(params, host);
}

struct simulated_server {
    const cost_profile & costs;
    simulated_clock &    clock;
    replay_drafter &     drafter;

    size_t n_steps = 0;

    void decode(size_t n_batch) {
        drafter.submitted();
        clock.spend_on_batch((int32_t) n_batch, costs.verify_ms((int32_t) n_batch));
        drafter.decoded((int32_t) n_batch);
    }

    // Returns how many tokens the step yields. The reply goes on at tokens[next] and stops before tokens[end].
    size_t step(const token_list & context, const token_list & tokens, const token_list & guesses, size_t end) {
        const size_t  next = context.size() + 1;
        const int32_t last = tokens[next - 1];

        token_list draft;
        drafter.draft(context, last, draft);

        const bool is_other = draft.empty();
        if (is_other && costs.mtp_tokens > 0) {
            clock.spend(costs.mtp_draft_ms);
            for (size_t i = next; i < next + costs.mtp_tokens; ++i) {
                draft.push_back(guesses[std::min(i, end - 1)]);
            }
        }
        drafter.lengthen(context, last, draft);

        size_t n_right = 0;
        while (n_right < draft.size() && next + n_right < end && draft[n_right] == tokens[next + n_right]) {
            n_right++;
        }

        if (costs.exceeds_window(draft.size())) {
            clock.spend(costs.checkpoint_ms);
        }
        decode(draft.size() + 1);

        if (costs.exceeds_window(draft.size() - n_right)) {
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

    void reply(const token_list & tokens, const token_list & guesses, size_t begin, size_t end) {
        token_list context(tokens.begin(), tokens.begin() + begin);

        drafter.begin(context);
        drafter.emit(tokens[begin]);
        while (context.size() + 1 < end) {
            for (size_t n = step(context, tokens, guesses, end); n > 0; --n) {
                context.push_back(tokens[context.size()]);
                drafter.emit(tokens[context.size()]);
            }
        }
        drafter.end();
    }
};

// Serves the beginning of the trace with every token renamed, which teaches a drafter all but the text itself.
void rehearse(simulated_server & server, const trace & input, bool misled, random_source random) {
    size_t n_generated = 0;
    for (auto each : input.conversations) {
        for (auto & token : each.tokens) {
            token += token == input.end_token ? 0 : input.n_vocab;
        }
        const auto guesses = mtp_guesses(each.tokens, 2 * input.n_vocab, misled, random);
        for (size_t i = 0; i + 1 < each.reply_bounds.size(); i += 2) {
            server.reply(each.tokens, guesses, each.reply_bounds[i], each.reply_bounds[i + 1]);

            n_generated += each.reply_bounds[i + 1] - each.reply_bounds[i];
            if (n_generated > REHEARSAL_TOKENS) {
                return;
            }
        }
    }
}

void run(const std::string & path, const settings & args) {
    const trace  input(path);
    cost_profile costs(args);

    const auto      seed = (uint64_t) args.number("seed");
    random_source   mtp_random{ 2 * seed };
    simulated_clock clock{ { 2 * seed + 1 }, args.number("noise"), args.number("stall_ms") };

    const auto       drafter = make_drafter(args, input, costs, clock);
    simulated_server server{ costs, clock, *drafter };

    const bool misled = args.number("misled") != 0;
    if (args.number("rehearsed") != 0) {
        rehearse(server, input, misled, random_source{ ~seed });
        server.n_steps = 0;
    }

    std::chrono::duration<double, std::milli> own_time{};

    std::cout.precision(10);
    std::cout << "{\"request_ms\":[";
    const char * separator = "";
    for (const auto & each : input.conversations) {
        const auto guesses = mtp_guesses(each.tokens, input.n_vocab, misled, mtp_random);
        for (size_t i = 0; i + 1 < each.reply_bounds.size(); i += 2) {
            const double before  = clock.true_ms;
            const auto   started = std::chrono::steady_clock::now();

            server.reply(each.tokens, guesses, each.reply_bounds[i], each.reply_bounds[i + 1]);

            own_time += std::chrono::steady_clock::now() - started;
            std::cout << separator << clock.true_ms - before;
            separator = ",";
        }
    }
    std::cout << "],\"steps\":" << server.n_steps << ",\"own_ms\":" << own_time.count()
              << ",\"statistics\":" << drafter->statistics() << "}\n";
}

}  // namespace

int main(int argc, char ** argv) {
    try {
        if (argc < 2) {
            throw std::invalid_argument("usage: replay TRACE key=value...");
        }
        settings args;
        for (int i = 2; i < argc; ++i) {
            const std::string argument = argv[i];
            const size_t      equals   = argument.find('=');

            args.values[argument.substr(0, equals)] = argument.substr(equals + 1);
        }
        run(argv[1], args);
        return 0;
    } catch (const std::exception & e) {
        std::cerr << e.what() << "\n";
        return 1;
    }
}
