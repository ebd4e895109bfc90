// All of contract.h on NEON but `dot_bytes`, in which the Arm sets differ.
#pragma once

#include <arm_neon.h>

#include <cstdint>

#include "kernels/simd/contract.h"
#include "kernels/simd/four_lanes.h"

FLP_BEGIN_SET_CODE

// NEON multiplies bytes of the same signedness only.
constexpr ByteEncoding byte_encoding() { return {.flip = 0x80, .adds_negative_weights = false}; }
constexpr bool prefers_pairs() { return false; }
constexpr bool prefers_near_prefetch() { return false; }

template <typename Vector>
FLP_INLINE void pin(Vector& /*value*/) {}

FLP_INLINE F32 fma(F32 a, F32 b, F32 c) {
  return as<F32>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}

FLP_INLINE F32 sqrt(F32 values) { return as<F32>(vsqrtq_f32(as<float32x4_t>(values))); }

FLP_INLINE I32 truncate(F32 values) { return as<I32>(vcvtq_s32_f32(as<float32x4_t>(values))); }

FLP_INLINE F32 widen_halves(Narrow halves) {
  return as<F32>(vcvt_f32_f16(as<float16x4_t>(halves)));
}

FLP_INLINE Narrow narrow_to_halves(F32 floats) {
  return as<Narrow>(vcvt_f16_f32(as<float32x4_t>(floats)));
}

FLP_INLINE U32 dot_words(U32 sums, U32 a, U32 b) {
  const auto left = as<int16x8_t>(a);
  const auto right = as<int16x8_t>(b);
  const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
  return sums + as<U32>(vpaddq_s32(low, vmull_high_s16(left, right)));
}

struct ByteWeights {
  int8x16_t bytes;
};

FLP_INLINE ByteWeights prepare_bytes(U32 weights) { return {as<int8x16_t>(weights)}; }

FLP_INLINE U16 add_saturating(U16 a, U16 b) {
  return as<U16>(vqaddq_s16(as<int16x8_t>(a), as<int16x8_t>(b)));
}

FLP_INLINE U16 multiply_pairs(U32 x, U32 weights) {
  return add_saturating((as<U16>(x) & 0xFF) * even_bytes(weights),
                        (as<U16>(x) >> 8) * odd_bytes(weights));
}

FLP_INLINE uint8x16_t low_bytes(I32 a, I32 b) {
  return vuzp1q_u8(as<uint8x16_t>(a), as<uint8x16_t>(b));
}

FLP_INLINE void store_band(uint8_t* target, const I32 (&levels)[kBandVectors]) {
  FLP_UNROLL for (int v = 0; v < kBandVectors; v += 4) {
    store(target + v * kLanes,
          vuzp1q_u8(low_bytes(levels[v], levels[v + 1]), low_bytes(levels[v + 2], levels[v + 3])));
  }
}

FLP_INLINE void transpose(U32 (&square)[kLanes]) {
  FLP_UNROLL for (int round = 0; round < 2; ++round) {
    const uint32x4x2_t first = vzipq_u32(as<uint32x4_t>(square[0]), as<uint32x4_t>(square[2]));
    const uint32x4x2_t second = vzipq_u32(as<uint32x4_t>(square[1]), as<uint32x4_t>(square[3]));
    FLP_UNROLL for (int i = 0; i < 2; ++i) {
      square[i] = as<U32>(first.val[i]);
      square[i + 2] = as<U32>(second.val[i]);
    }
  }
}

FLP_INLINE U32 look_up(U32 table, U32 indices) {
  return as<U32>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(indices)));
}

FLP_END_SET_CODE
