// Four-bit weights. Each is one of 16 int8 values, so a layer of them is exactly an int8 layer.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "base/matrix.h"
#include "quant/weights.h"
#include "runtime/threads.h"

namespace fakelowp {

// Rotated weights are bell-shaped, and these round a bell with the least squared error (Max, 1960).
// They stop at 64, so that two products with bytes always fit 16 bits.
constexpr std::array<int8_t, 16> kInt4Values = {-64, -48, -38, -29, -22, -15, -9, -3,
                                                3,   9,   15,  22,  29,  38,  48, 64};

// The code of the nearest value. A tie goes away from zero, and 0 counts as positive.
template <typename Real>
uint8_t nearest_code(Real value) {
  static constexpr auto kByHalves = [] {  // every midpoint is a whole number of halves
    std::array<uint8_t, 128> codes{};
    for (int halves = 0, code = 8; halves < 128; ++halves) {
      if (code < 15 && halves >= kInt4Values[code] + kInt4Values[code + 1]) ++code;
      codes[halves] = code;
    }
    return codes;
  }();
  const uint8_t code = kByHalves[static_cast<int>(std::min(Real{127}, 2 * std::abs(value)))];
  return code ^ (value < 0 ? 15 : 0);
}

// The scale under which a rotated row is rounded with the least error, or nearly. 0 for zeros.
float int4_scale_of(std::span<const double> row);

// Rounds each weight by itself. The rows of the result are padded.
QuantizedWeight quantize_int4(const Threads& threads, const Input& weight,
                              std::span<const float> factors);

}  // namespace fakelowp
