// Keeping a rotated weight's common row apart.
//
// The rows of a language model's head often share one large row, and the head's inputs tend to lie
// along that row too. It then sets the scales on both sides, and leaves few levels for what tells
// the outputs apart. So its direction u is taken out of both, and multiplied in float32:
//
//     t = x' . u          c = w' . u          x' . w' = (x' - t u) . (w' - c u) + t c
//
// Neither row gets longer by that. docs/numerics.md gives the arithmetic.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/matrix.h"
#include "base/unaligned.h"
#include "quant/weights.h"
#include "runtime/threads.h"

namespace fakelowp {

struct CenteredWeight {
  QuantizedWeight integers;         // of w' - c u
  std::vector<float> direction;     // u, of length 1
  std::vector<float> common_row;    // u, with the rotation undone
  std::vector<float> projections;   // c, for each output
  std::vector<float> coefficients;  // how much of the common row each output's integers lack
};

// Nothing, if the rows have too little in common. `previous` is a direction for as many inputs, or
// absent. It stays while it still suits, since another would round every value again.
std::optional<CenteredWeight> quantize_centered(const Threads& threads, const Input& weight,
                                                std::span<const float> factors,
                                                UnalignedArray<float> previous = {});

// Takes t u from a rotated row of input, and returns t.
float remove_direction(std::span<float> row, UnalignedArray<float> direction);

}  // namespace fakelowp
