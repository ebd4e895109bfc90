// Which keys one query sees.
#pragma once

#include <algorithm>

#include "base/index.h"
#include "drivers/attention.h"

namespace fakelowp {

// By the positions alone. `position` is the query's, counted in keys.
inline Range keys_within_reach(const AttentionOptions& options, int64_t position, int64_t keys) {
  if (!options.causal) return {0, keys};
  const int64_t end = std::max<int64_t>(position + 1, 0);
  return {options.window > 0 ? std::max<int64_t>(end - options.window, 0) : 0, end};
}

// `keys`, less those at either end that a row of the mask hides.
Range without_hidden_ends(const Input& mask_row, Range keys);

// Adds a row of the mask to the scores of these keys, which count in powers of two. `buffer` has
// room for as many floats.
void apply_mask(const Input& mask_row, Range keys, float* scores, float* buffer);

// An added mask hides a key with this or less.
constexpr float kHiddenByMask = -1e38F;
constexpr float kLog2OfE = 1.44269502F;

}  // namespace fakelowp
