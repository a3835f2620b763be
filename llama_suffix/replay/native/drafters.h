#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

using token_list = std::vector<int32_t>;

// A drafter under test, driven by the calls that llama-server makes, in their order.
struct replay_drafter {
    virtual ~replay_drafter() = default;

    virtual void begin(const token_list & /*prompt*/) {}

    virtual void draft(const token_list & /*context*/, int32_t /*last*/, token_list & /*result*/) {}

    virtual void lengthen(const token_list & /*context*/, int32_t /*last*/, token_list & /*result*/) {}

    virtual void submitted() {}

    virtual void decoded(int32_t /*n_tokens*/) {}

    virtual void accept(int32_t /*n_accepted*/, bool /*is_other*/) {}

    virtual void emit(int32_t /*token*/) {}

    virtual void end() {}

    virtual std::string statistics() const { return "null"; }
};

// Upstream's ngram-mod, with its default settings.
std::unique_ptr<replay_drafter> make_ngram_mod();
