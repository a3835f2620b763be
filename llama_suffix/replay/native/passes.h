// How llama.cpp divides a batch into passes over the weights, with a KV cache that all slots share.

#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

struct pass {
    int32_t n_slots;
    int32_t n_tokens;

    bool operator!=(const pass & other) const { return n_slots != other.n_slots || n_tokens != other.n_tokens; }
};

// `left` has the tokens of each slot in the batch. A negative `window` is an attention model, which takes any batch.
// A recurrent one needs as many tokens from each slot of a pass, and keeps a slot's last window + 1 tokens together.
inline std::vector<pass> split_into_passes(std::vector<int32_t> left, int32_t window) {
    if (window < 0) {
        return {
            { (int32_t) left.size(), std::accumulate(left.begin(), left.end(), 0) }
        };
    }

    std::vector<pass> passes;
    while (!left.empty()) {
        const int32_t n_least = *std::min_element(left.begin(), left.end());

        const auto first_torn =
            std::find_if(left.begin(), left.end(), [&](int32_t n) { return n > n_least && n - n_least <= window; });

        const int32_t n_slots = std::max<int32_t>(1, first_torn - left.begin());
        const int32_t n_each  = first_torn == left.begin() ? left.front() : n_least;

        passes.push_back({ n_slots, n_slots * n_each });
        std::for_each_n(left.begin(), n_slots, [&](int32_t & n) { n -= n_each; });
        left.erase(std::remove(left.begin(), left.end(), 0), left.end());
    }
    return passes;
}
