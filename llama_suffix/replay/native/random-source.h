#pragma once

#include <cmath>
#include <cstdint>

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
