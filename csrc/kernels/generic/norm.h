// LayerNorm and RMSNorm.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/row_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

// The mean of x - center, or of its square. Whatever the vector's width, there are 16 running sums,
// which take the values in turn and are then folded in half four times.
template <bool kSquares>
FLP_INLINE float mean_of(const float* x, int64_t count, float center) {
  F32 sums[kPanelVectors] = {};
  for (int64_t first = 0; first < count; first += kPanelWidth) {
    FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t rest = count - first - v * kLanes;
      if (rest <= 0) break;
      F32 value = load_first(x + first + v * kLanes, rest) - center;
      if (rest < kLanes) value = lane_numbers() < static_cast<int>(rest) ? value : F32{};
      sums[v] += kSquares ? value * value : value;
    }
  }
  float lanes[kPanelWidth];
  FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(lanes + v * kLanes, sums[v]);
  FLP_UNROLL for (int half = kPanelWidth / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0] / static_cast<float>(count);
}

inline void normalize(const NormArgs& given) {
  const NormArgs args = given;  // a copy, which the stores to y cannot alias
  const float mean = args.centers ? mean_of<false>(args.x, args.count, 0) : 0;
  const float gain = 1 / std::sqrt(mean_of<true>(args.x, args.count, mean) + args.epsilon);
  for (int64_t k = 0; k < args.count; k += kLanes) {
    const F32 value = (load_first(args.x + k, args.count - k) - mean) * gain;
    store_first(args.y + k, value * load<F32>(args.weight + k) + load<F32>(args.bias + k),
                args.count - k);
  }
}

FLP_END_SET_CODE
