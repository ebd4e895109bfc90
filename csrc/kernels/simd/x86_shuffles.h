// The primitives that AVX-512 shares with AVX2.
#pragma once

#include <immintrin.h>
#include <cstdint>

#include "base/unaligned.h"
#include "kernels/simd/contract.h"

FLP_BEGIN_SET_CODE

// Broadcasts and blends: vpgatherdd is slower on AMD, and on Intel since the Downfall fix.
template <typename Index>
FLP_INLINE __m256i gather_eight_quads(const uint8_t* x, UnalignedArray<Index> indices,
                                      uint32_t mask) {
  __m256i quads[8];
  FLP_UNROLL for (int i = 0; i < 8; ++i) {
    quads[i] = _mm256_set1_epi32(load<int32_t>(x + (indices[i] & mask) * kQuad));
  }
  FLP_UNROLL for (int i = 0; i < 8; i += 2) {
    quads[i] = _mm256_blend_epi32(quads[i], quads[i + 1], 0xAA);
  }
  return _mm256_blend_epi32(_mm256_blend_epi32(quads[0], quads[2], 0xCC),
                            _mm256_blend_epi32(quads[4], quads[6], 0xCC), 0xF0);
}

// A pattern for vpshufb, which indexes within 16 bytes and clears where the top bit is set.
struct ByteMove {
  U32 pattern;
};

FLP_INLINE ByteMove byte_move(uint32_t from, uint32_t to) {
  const U32 lane_starts = as<U32>(lane_numbers() % 4 * 4);
  return {(lane_starts << 8 * to | (0x80808080U & ~(0xFFU << 8 * to))) + (from << 8 * to)};
}

FLP_END_SET_CODE
