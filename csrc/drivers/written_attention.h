// Attention as a model writes it out: a product, a scale, some additions, a softmax and a product.
// Each step has the bits of its own operator, and the scores never leave the cache.
#pragma once

#include <span>

#include "drivers/attention.h"

namespace fakelowp {

struct WrittenSteps {
  float scale = 1;
  bool divides = false;                   // by the scale
  std::span<const Heads> addends = {};    // queries by keys
  std::span<const int64_t> lengths = {};  // as in AttentionOptions
};

// The operands and y are as for `attention`. There is at least one key.
void written_attention(const Cpu& cpu, const Heads& queries, const Heads& keys, const Heads& values,
                       const WrittenSteps& steps, const Output& y);

}  // namespace fakelowp
