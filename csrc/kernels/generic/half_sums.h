// Caffe2's fp16 arithmetic. In docs/emulation.md, r() is `to_half` and f() is `flush`.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "base/float_environment.h"
#include "base/narrow_float.h"
#include "kernels/floating_arguments.h"
#include "kernels/generic/floating.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

FLP_INLINE F32 to_half(F32 value) { return widen_halves(narrow_to_halves(value)); }

FLP_INLINE F32 flush(F32 value) { return abs(value) >= kHalfMinNormal ? value : F32{}; }

// Works in place on whole vectors. Returns the sum of the magnitudes, which bounds later sums.
inline float round_to_half(float* x, int64_t count, HalfRounding rounding) {
  F32 norms = {};
  for (int64_t k = 0; k < count; k += kLanes) {
    F32 value = load<F32>(x + k);
    if (rounding.clamp) value = max(min(value, splat(kHalfMax)), splat(-kHalfMax));
    value = to_half(value);
    if (rounding.flush) value = flush(value);
    store(x + k, value);
    norms += abs(value);
  }
  float norm = 0;
  for (int lane = 0; lane < kLanes; ++lane) norm += norms[lane];
  return norm;
}

// `halves` may start where `x` does. Returns the largest magnitude, or NaN if there is one.
inline float store_halves(const float* x, int64_t count, uint16_t* halves) {
  I32 magnitudes = {};
  for (int64_t k = 0; k < count; k += kLanes) {
    const auto value = load<F32>(x + k);
    magnitudes = max(magnitudes, magnitude_bits(value));
    store(halves + k, narrow_to_halves(value));
  }
  int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = std::max<int32_t>(largest, magnitudes[lane]);
  return float_of(largest);
}

// The definition, by conversions. x arrives rounded and flushed.
template <bool kFlushSums>
struct HalfArithmetic {
  static constexpr int64_t kWeightBytes = 2;
  using Weights = F32;

  FLP_INLINE static F32 load_weights(const uint8_t* source) {
    return flush(widen_halves(load<Narrow>(source)));
  }
  FLP_INLINE static F32 add(F32 sum, F32 x, F32 w) {
    const F32 rounded = to_half(sum + flush(to_half(x * w)));
    return kFlushSums ? flush(rounded) : rounded;
  }
  // The total is an fp16 value already.
  FLP_INLINE static F32 fold(F32 total, F32 sum) { return to_half(flush(total) + sum); }
};

// The same bits without conversions, provided that all is finite and nothing overflows. It has to
// run under FlushingArithmetic.
//
// Both roundings rest on one fact: the last place of 8192 v in float32 is that of v in fp16.
// Products are scaled so that fp16's smallest normal is float32's, and the processor then flushes
// them at no cost.
template <bool kFlushSums>
struct BoundedHalfArithmetic : HalfArithmetic<kFlushSums> {
  static constexpr float kScale = FLT_MIN / kHalfMinNormal;

  struct Weights {
    F32 value;
    F32 shifted;
  };

  FLP_INLINE static Weights load_weights(const uint8_t* source) {
    const F32 value = HalfArithmetic<kFlushSums>::load_weights(source);
    return {value * kScale, value * (8192 * kScale)};
  }

  FLP_INLINE static F32 add(F32 sum, F32 x, Weights w) {
    // A product has 22 bits, so `shift` is an even number of last places and ties go to even.
    // Any shift in [0.5, 1) rounds as for subnormals; 0.75 stays inside with either sign.
    const F32 shift = magnitude_at_least(x * w.shifted, splat(0.75F * kScale));
    const F32 product = fma(x, w.value, shift) - shift;
    // 8192 v - fl(8191 v) is v rounded to 11 bits. (With 8193, a v just under a power of two would
    // round at the wrong place.) A subnormal sum is exact, and has fewer bits than that.
    const F32 exact = fma(product, splat(1 / kScale), sum);
    const F32 rounded = fma(exact, splat(8192.0F), exact * -8191.0F);
    return kFlushSums ? flush(rounded) : rounded;
  }
};

template <bool kFlushSums, TileShape kTile>
void multiply_bounded_halves(const PanelArgs& args) {
  if constexpr (kCanFlushToZero) {
    const FlushingArithmetic flushing;
    multiply_panels<BoundedHalfArithmetic<kFlushSums>, kTile>(args);
  } else {
    multiply_panels<HalfArithmetic<kFlushSums>, kTile>(args);
  }
}

FLP_END_SET_CODE
