// Norms, softmax, and the transposition of keys.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "base/index.h"
#include "kernels/generic/functions.h"
#include "kernels/row_arguments.h"
#include "kernels/sheet.h"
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

FLP_INLINE float largest_score(const float* scores, int64_t count) {
  F32 highs[kPanelVectors];
  FLP_UNROLL for (F32& high : highs) high = splat(-INFINITY);
  for (int64_t first = 0; first < count; first += kPanelWidth) {
    FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      highs[v] = max(load<F32>(scores + first + v * kLanes), highs[v]);
    }
  }
  FLP_UNROLL for (int v = 1; v < kPanelVectors; ++v) highs[0] = max(highs[0], highs[v]);
  float largest = highs[0][0];
  for (int lane = 1; lane < kLanes; ++lane) largest = std::max<float>(largest, highs[0][lane]);
  return largest;
}

// Replaces each score by the weight 2^(score - the largest), and returns the inverse of their sum.
// They are summed as multiples of 2^-30, so neither their order nor any padding matters.
inline float exponentiate(float* scores, int64_t count) {
  constexpr int64_t kSafeCount = kLanes << 16;  // for sums of 16-bit halves
  const float largest = largest_score(scores, count);
  const float origin = largest == -INFINITY ? 0 : largest;
  int64_t total = 0;
  for (const Range part : Pieces{{0, count}, kSafeCount}) {
    U32 wrapped = {};
    U32 high_halves = {};
    for (int64_t k = part.begin; k < part.end; k += kLanes) {
      const F32 exponent = load<F32>(scores + k) - origin;
      const F32 power = power_of_two(max(splat(kLeastLogWeight), exponent));
      const F32 weight = exponent < kLeastLogWeight ? F32{} : power;
      store(scores + k, weight);
      const auto units = as<U32>(truncate(weight * 0x1p30F));
      wrapped += units;
      high_halves += units >> 16;
    }
    const U32 low_halves = wrapped - (high_halves << 16);
    for (int lane = 0; lane < kLanes; ++lane) {
      total += (int64_t{high_halves[lane]} << 16) + low_halves[lane];
    }
  }
  return total == 0 ? 0 : static_cast<float>(0x1p30 / static_cast<double>(total));
}

// Lays up to 16 rows out as a panel (see format/panels.h). Its spare lanes repeat the last row.
inline void make_panel(Sheet<const float> rows, float* panel) {
  for (int64_t v = 0; v < kPanelVectors; ++v) {
    const float* sources[kLanes];
    FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
      sources[i] = rows.row(std::min(v * kLanes + i, rows.rows - 1));
    }
    for (int64_t k = 0; k < rows.columns; k += kLanes) {
      U32 square[kLanes];
      FLP_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<U32>(sources[i] + k);
      transpose(square);
      FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(panel + (k + i) * kPanelWidth + v * kLanes, square[i]);
      }
    }
  }
}

FLP_END_SET_CODE
