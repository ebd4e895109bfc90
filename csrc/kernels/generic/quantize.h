// Quantizing one input row, straight into the form that the products read.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/index.h"
#include "base/narrow_float.h"
#include "format/int8.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

// Compared as integers, NaN and inf rank above every finite value of their sign.
struct Extremes {
  FLP_INLINE void add(F32 values) {
    highs = max(highs, as<I32>(values));
    lows = max(lows, as<U32>(values));
  }

  FLP_INLINE RowExtent extent() const {
    return {float_of(std::max(largest_lane(lows), bits_of(-0.0F))), float_of(largest_lane(highs))};
  }

  I32 highs = {};
  U32 lows = {};
};

inline RowExtent measure_row(const float* x, int64_t count) {
  Extremes even;
  Extremes odd;
  for (int64_t k = 0; k < count; k += 2 * kLanes) {
    even.add(load<F32>(x + k));
    odd.add(load<F32>(x + k + kLanes));
  }
  return Extremes{max(even.highs, odd.highs), max(even.lows, odd.lows)}.extent();
}

FLP_INLINE F32 amplify(F32 x, RowQuantizer quantizer) {
  return x * quantizer.normalizer * quantizer.gain;
}

inline void quantize_bytes(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row) {
  for (int64_t k = 0; k < count; k += kBandDepth) {
    I32 levels[kBandVectors];
    FLP_UNROLL for (int v = 0; v < kBandVectors; ++v) {
      const I32 level = round_nearest(amplify(load<F32>(x + k + v * kLanes), quantizer));
      // The zero point is rounded too, so the top of the range can land on 256.
      levels[v] = min(level + quantizer.zero_point, I32{} + 255) ^ byte_encoding().flip;
    }
    store_band(row + k, levels);
  }
}

inline void quantize_words(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row) {
  using Quads = uint64_t __attribute__((vector_size(sizeof(Narrow))));
  for (int64_t k = 0; k < count; k += kLanes) {
    const I32 levels = round_nearest(amplify(load<F32>(x + k), quantizer));
    const auto quads = as<Quads>(__builtin_convertvector(levels, Narrow));
    const Quads swap = (quads ^ quads >> 16) & 0xFFFF0000U;  // into word_position order
    store(row + 2 * k, quads ^ swap ^ swap << 16);
  }
}

// The lowest and highest value of up to kLanes bands, one band in each lane.
FLP_INLINE void measure_bands(const float* x, int64_t bands, F32& low, F32& high) {
  U32 lows[kLanes];
  U32 highs[kLanes];
  FLP_UNROLL for (int band = 0; band < kLanes; ++band) {
    const float* first = x + (band < bands ? band : 0) * kBandDepth;
    low = high = load<F32>(first);
    FLP_UNROLL for (int v = 1; v < kBandVectors; ++v) {
      low = min(low, load<F32>(first + v * kLanes));
      high = max(high, load<F32>(first + v * kLanes));
    }
    lows[band] = as<U32>(low);
    highs[band] = as<U32>(high);
  }
  transpose(lows);
  transpose(highs);
  low = as<F32>(lows[0]);
  high = as<F32>(highs[0]);
  FLP_UNROLL for (int lane = 1; lane < kLanes; ++lane) {
    low = min(low, as<F32>(lows[lane]));
    high = max(high, as<F32>(highs[lane]));
  }
}

inline void quantize_bands(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row) {
  const BandRow layout{count / kBandDepth};
  for (const Range bands : Pieces{{0, layout.bands}, kLanes}) {
    F32 low;
    F32 high;
    measure_bands(x + bands.begin * kBandDepth, bands.size(), low, high);
    const I32 offset = floor(amplify(low, quantizer));
    const F32 span = amplify(high, quantizer) - to_float(offset);
    const I32 step = max(ceil(span / float{kLargestBandLevel}), I32{} + 1);
    store(row + layout.offsets() + 2 * bands.begin, __builtin_convertvector(offset, Narrow));
    store(row + layout.steps() + 4 * bands.begin, prefers_pairs() ? step | step << 16 : step);

    float offsets[kLanes];
    float reciprocals[kLanes];
    store(offsets, to_float(offset));
    store(reciprocals, 1.0F / to_float(step));
    for (int64_t band = 0; band < bands.size(); ++band) {
      const int64_t k = (bands.begin + band) * kBandDepth;
      I32 levels[kBandVectors];
      FLP_UNROLL for (int v = 0; v < kBandVectors; ++v) {
        const F32 value = amplify(load<F32>(x + k + v * kLanes), quantizer);
        levels[v] = round_nearest((value - offsets[band]) * reciprocals[band]);
      }
      store_band(row + k, levels);
    }
  }
}

FLP_END_SET_CODE
