// Rotary positions: each pair of a head's features turns by an angle that grows with the position.
#pragma once

#include <cstdint>
#include <span>

namespace fakelowp {

// Writes scale * cos and scale * sin of position * frequency, twice over, as transformers has them.
void rotary_row(int64_t position, std::span<const float> frequencies, float scale, float* cos,
                float* sin);

// Feature k is paired with feature k + count / 2.
void turn_head(float* head, int64_t count, const float* cos, const float* sin);

}  // namespace fakelowp
