// contract.h in plain C++, for any processor.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/narrow_float.h"
#include "kernels/simd/contract.h"
#include "kernels/simd/four_lanes.h"

FLP_BEGIN_SET_CODE

constexpr ByteEncoding byte_encoding() { return {.flip = 0, .adds_negative_weights = false}; }
constexpr bool prefers_pairs() { return false; }
constexpr bool prefers_near_prefetch() { return false; }

template <typename Vector>
FLP_INLINE void pin(Vector& /*value*/) {}

FLP_INLINE F32 fma(F32 a, F32 b, F32 c) {
  FLP_UNROLL for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

FLP_INLINE F32 sqrt(F32 values) {
  FLP_UNROLL for (int i = 0; i < kLanes; ++i) values[i] = std::sqrt(values[i]);
  return values;
}

FLP_INLINE I32 truncate(F32 values) {
  return __builtin_convertvector(abs(values) < 0x1p31F ? values : F32{}, I32);
}

inline F32 widen_halves(Narrow halves) {
  F32 floats = {};
  for (int i = 0; i < kLanes; ++i) floats[i] = half_to_float(halves[i]);
  return floats;
}

inline Narrow narrow_to_halves(F32 floats) {
  Narrow halves = {};
  for (int i = 0; i < kLanes; ++i) halves[i] = float_to_half(floats[i]);
  return halves;
}

FLP_INLINE U32 dot_words(U32 sums, U32 a, U32 b) {
  return sums + as<U32>(low_words(a) * low_words(b)) + as<U32>(high_words(a) * high_words(b));
}

struct ByteWeights {
  U16 even;
  U16 odd;
};

FLP_INLINE ByteWeights prepare_bytes(U32 weights) {
  return {even_bytes(weights), odd_bytes(weights)};
}

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
  const auto even = as<U32>((as<U16>(x) & 0xFF) * w.even);
  const auto odd = as<U32>((as<U16>(x) >> 8) * w.odd);
  return sums + as<U32>(low_words(even) + high_words(even) + low_words(odd) + high_words(odd));
}

FLP_INLINE U16 add_saturating(U16 a, U16 b) {
  const auto sum = as<I16>(a + b);
  const I16 overflowed = ((as<I16>(a) ^ sum) & (as<I16>(b) ^ sum)) < 0;
  return as<U16>(overflowed ? (as<I16>(a) >> 15) ^ INT16_MAX : sum);
}

FLP_INLINE U16 multiply_pairs(U32 x, U32 weights) {
  const ByteWeights w = prepare_bytes(weights);
  return add_saturating((as<U16>(x) & 0xFF) * w.even, (as<U16>(x) >> 8) * w.odd);
}

FLP_INLINE void store_band(uint8_t* target, const I32 (&levels)[kBandVectors]) {
  for (int i = 0; i < kBandDepth; ++i) target[i] = levels[i / kLanes][i % kLanes];
}

FLP_INLINE void transpose(U32 (&square)[kLanes]) {
  FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
    FLP_UNROLL for (int j = 0; j < i; ++j) {
      const uint32_t below = square[i][j];
      square[i][j] = square[j][i];
      square[j][i] = below;
    }
  }
}

inline U32 look_up(U32 table, U32 indices) {
  U8 bytes = {};
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = as<U8>(table)[as<U8>(indices)[i]];
  return as<U32>(bytes);
}

FLP_END_SET_CODE
