#include "base/input_format.h"

#include <array>
#include <limits>

#include "base/narrow_float.h"
#include "base/wide_vectors.h"

namespace fakelowp {
namespace {

template <auto kNarrow, auto kWiden>
void round_trip(float* values, int64_t count) {
  on_wide_vectors([=] {
    for (int64_t i = 0; i < count; ++i) values[i] = kWiden(kNarrow(values[i]));
  });
}

// A NaN is made quiet first, or dropping its payload would leave an infinity.
uint32_t float_to_tf32(float value) {
  return (bits_of(value) | (value != value ? 1U << 22 : 0)) & ~0x1FFFU;
}

}  // namespace

void round_to_format(float* values, int64_t count, InputFormat format) {
  switch (format) {
    case InputFormat::kFp16: return round_trip<float_to_half, half_to_float>(values, count);
    case InputFormat::kBf16: return round_trip<float_to_bfloat, bfloat_to_float>(values, count);
    case InputFormat::kTf32: return round_trip<float_to_tf32, float_of>(values, count);
    case InputFormat::kE4M3: return round_trip<float_to_e4m3, e4m3_to_float>(values, count);
    case InputFormat::kE5M2: return round_trip<float_to_e5m2, e5m2_to_float>(values, count);
  }
}

float fp8_row_scale(const Input& matrix, int64_t row, InputFormat format) {
  std::array<float, 256> part;
  uint32_t largest = 0;
  for (const Range k : Pieces{{0, matrix.columns}, part.size()}) {
    read_floats(matrix, {row, row + 1}, k, part.data(), 0);
    largest = std::max(largest, largest_magnitude_bits(part.data(), k.size()));
  }
  if (largest == 0) return 1;
  const float scale = float_of(largest) / facts_of(format).fp8_max;
  return scale == 0 ? std::numeric_limits<float>::denorm_min() : scale;
}

}  // namespace fakelowp
