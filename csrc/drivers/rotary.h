// Rotary positions: each pair of a head's features turns by an angle that grows with the position.
#pragma once

#include <cstdint>
#include <span>

#include "drivers/attention.h"

namespace fakelowp {

// Writes scale * cos and scale * sin of position * frequency, twice over, as transformers has them.
void rotary_row(int64_t position, std::span<const float> frequencies, float scale, float* cos,
                float* sin);

// Feature k is paired with feature k + count / 2.
void apply_rope(float* head, int64_t count, const float* cos, const float* sin);

// The same for every head of x. `cos` and `sin` have one head, with a row for each position. y has
// a row for each position too, with its heads side by side.
void apply_rope(const Threads& threads, const Heads& x, const Heads& cos, const Heads& sin,
                float* y);

}  // namespace fakelowp
