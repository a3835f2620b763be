// What a replay is given: its settings, the trace and the cost profile.

#pragma once

#include "drafters.h"
#include "suffix-file.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>

constexpr int TRACE_VERSION = 2;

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

struct conversation {
    token_list tokens;
    token_list reply_bounds;

    bool is_sampled = false;

    size_t n_replies() const { return reply_bounds.size() / 2; }
};

// Whitespace-separated integers: format version, vocabulary size, end token, number of conversations; then for each
// conversation whether it is sampled, and its two lists, each behind its length.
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
            file >> each.is_sampled;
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
    double  switch_ms;
    double  head_trip_ms;
    double  mtp_right_new;  // zero where MTP has no confidence
    double  mtp_decay;
    double  mtp_head_share;
    bool    is_mtp_overconfident;

    explicit cost_profile(const settings & args) :
        mtp_tokens((int32_t) args.number("mtp_tokens")),
        window((int32_t) args.number("window")),
        mtp_draft_ms(args.number("mtp_draft_ms")),
        checkpoint_ms(args.number("checkpoint_ms")),
        restore_ms(args.number("restore_ms")),
        switch_ms(args.number("switch_ms")),
        head_trip_ms(args.number("head_trip_ms")),
        mtp_right_new(args.number("mtp_right_new")),
        mtp_decay(args.number("mtp_decay")),
        mtp_head_share(args.number("mtp_head_share")),
        is_mtp_overconfident(args.number("overconfident") != 0) {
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

    // With a head that has this share of the output matrix's rows.
    double mtp_call_ms(double row_share) const {
        return mtp_draft_ms / mtp_tokens * (1.0 - mtp_head_share * (1.0 - row_share)) +
               (row_share < 1.0) * head_trip_ms;
    }

    bool has_confidence() const { return mtp_right_new > 0.0; }
};
