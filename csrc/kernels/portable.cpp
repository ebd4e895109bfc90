// The set that runs anywhere. Its primitives are the definitions that the other sets must match.
#include "kernels/sets.h"
#include "kernels/simd/target.h"

#define FLP_LANES 4
#include "kernels/simd/vector.h"
// Needs vector.h.
#include "kernels/simd/four_lanes.h"

namespace fakelowp {
namespace {

constexpr TileShape kByteShape = {2, 1};
constexpr TileShape kWordShape = {2, 1};
constexpr TileShape kBandShape = {1, 1};
constexpr TileShape kSaturatingShape = {2, 1};
constexpr TileShape kFloatShape = {2, 1};
constexpr TileShape kHalfShape = {1, 1};
constexpr int kTensorCoreRows = 1;
constexpr int kSparseAccumulators = 8;

constexpr ByteEncoding kByteEncoding = {.flip = 0, .adds_negative_weights = false};
// True for a set that has `multiply_pairs` in hardware but no dot product of bytes.
constexpr bool kSumsPairsInInt16 = false;

// Keeps the compiler from moving or regrouping the work that made `value`.
template <typename Vector>
FLP_INLINE void pin(Vector& /*value*/) {}

FLP_INLINE F32 fma(F32 a, F32 b, F32 c) {
  FLP_UNROLL for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

// Toward zero. Out of range, a lane may hold anything.
FLP_INLINE I32 truncate(F32 values) {
  return __builtin_convertvector(abs(values) < 0x1p31F ? values : F32{}, I32);
}

F32 widen_halves(Narrow halves) {
  F32 floats = {};
  for (int i = 0; i < kLanes; ++i) floats[i] = half_to_float(halves[i]);
  return floats;
}

Narrow narrow_to_halves(F32 floats) {
  Narrow halves = {};
  for (int i = 0; i < kLanes; ++i) halves[i] = float_to_half(floats[i]);
  return halves;
}

// Adds the two int16 products of each lane onto `sums`.
FLP_INLINE U32 dot_words(U32 sums, U32 a, U32 b) {
  return sums + as<U32>(low_words(a) * low_words(b)) + as<U32>(high_words(a) * high_words(b));
}

// int8 weights, in the form that `dot_bytes` takes.
struct ByteWeights {
  U16 even;
  U16 odd;
};

FLP_INLINE ByteWeights prepare_bytes(U32 weights) {
  return {even_bytes(weights), odd_bytes(weights)};
}

// Adds the four byte products of each lane onto `sums`, as ByteEncoding describes.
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

// The saturated int16 sum of each two uint8 by int8 products.
FLP_INLINE U16 multiply_pairs(U32 x, U32 weights) {
  const ByteWeights w = prepare_bytes(weights);
  return add_saturating((as<U16>(x) & 0xFF) * w.even, (as<U16>(x) >> 8) * w.odd);
}

// Stores levels from 0 to 255 as bytes.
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

}  // namespace
}  // namespace fakelowp

#include "kernels/generic/table.h"

namespace fakelowp {
extern constinit const KernelSet kPortableKernels = make_kernel_set("portable");
}  // namespace fakelowp
