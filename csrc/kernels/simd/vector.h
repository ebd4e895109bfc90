// Vector types of kLanes 32-bit lanes, and what the compiler can do with them unaided.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "base/narrow_float.h"
#include "format/header.h"
#include "format/int8.h"
#include "kernels/simd/target.h"

FLP_BEGIN_SET_CODE

constexpr int64_t kLanes = FLP_LANES;
static_assert(kPanelWidth % kLanes == 0, "a panel must be whole vectors");
constexpr int64_t kVectorBytes = 4 * kLanes;
constexpr int64_t kPanelVectors = kPanelWidth / kLanes;
constexpr int64_t kBandVectors = kBandDepth / kLanes;

using F32 = float __attribute__((vector_size(kVectorBytes)));
using I32 = int32_t __attribute__((vector_size(kVectorBytes)));
using U32 = uint32_t __attribute__((vector_size(kVectorBytes)));
using I16 = int16_t __attribute__((vector_size(kVectorBytes)));
using U16 = uint16_t __attribute__((vector_size(kVectorBytes)));
using I8 = int8_t __attribute__((vector_size(kVectorBytes)));
using U8 = uint8_t __attribute__((vector_size(kVectorBytes)));
// One 16-bit value for each 32-bit lane.
using Narrow = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

template <typename To, typename From>
FLP_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <typename Vector>
FLP_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <typename Vector>
FLP_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Stops the compiler from deriving one address from another, which costs an addition for each use.
template <typename Scalar>
FLP_INLINE void hide(Scalar& value) {
  asm("" : "+r"(value));
}

// A core can have many more lines on their way to L2 than to L1, which counts when they come from
// memory.
enum class Into : int { kL2 = 2, kL1 = 3 };

// The address may lie outside any buffer. But if its page is unmapped or has never been touched,
// the processor searches the page tables anew each time, which can make a tile five times as slow.
// So tiles that pass over the same weights again and again do not fetch beyond their end.
template <Into kCache = Into::kL1, int kLines = 1>
FLP_INLINE void prefetch(const void* base, int64_t offset) {
  uintptr_t first = reinterpret_cast<uintptr_t>(base) + offset;
  if constexpr (kLines > 1) hide(first);  // or GCC keeps an offset for each line, on the stack
  FLP_UNROLL for (uintptr_t line = 0; line < kLines; ++line) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(first + 64 * line), 0,
                       static_cast<int>(kCache));
  }
}

// Loads at most `bytes`. The rest are zeros.
template <typename Vector>
FLP_INLINE Vector load_bytes(const void* source, int64_t bytes) {
  if (bytes >= int64_t{sizeof(Vector)}) [[likely]] {
    return load<Vector>(source);
  }
  uint8_t whole[sizeof(Vector)] = {};
  if (bytes > 0) std::memcpy(whole, source, bytes);
  return load<Vector>(whole);
}

// These two take at most `count` lanes.
FLP_INLINE F32 load_first(const float* source, int64_t count) {
  return load_bytes<F32>(source, 4 * count);
}

FLP_INLINE void store_first(float* target, F32 vector, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return store(target, vector);
  }
  float whole[kLanes];
  store(whole, vector);
  std::memcpy(target, whole, 4 * count);
}

FLP_INLINE F32 splat(float value) { return value - F32{}; }  // adding would lose -0
FLP_INLINE U32 splat(uint32_t value) { return value + U32{}; }
FLP_INLINE U32 splat_at(const void* source) { return splat(load<uint32_t>(source)); }

FLP_INLINE I32 lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kNumbers);
}

// These give `b` when either is NaN.
template <typename Vector>
FLP_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

template <typename Vector>
FLP_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <int kDistance, typename Vector, size_t... kLane>
FLP_INLINE Vector partners_at(Vector values, std::index_sequence<kLane...> /*lanes*/) {
  return Vector{values[kLane ^ kDistance]...};
}

// Exchanges each lane with the one at this distance, which is a power of two.
template <int kDistance, typename Vector>
FLP_INLINE Vector partners_at(Vector values) {
  return partners_at<kDistance>(values, std::make_index_sequence<kLanes>());
}

template <typename Vector, int kDistance = kLanes / 2>
FLP_INLINE auto largest_lane(Vector values) {
  values = max(values, partners_at<kDistance>(values));
  if constexpr (kDistance == 1) {
    return +values[0];
  } else {
    return largest_lane<Vector, kDistance / 2>(values);
  }
}

// For floats, its last bits depend on kLanes.
template <typename Vector, int kDistance = kLanes / 2>
FLP_INLINE auto sum_of_lanes(Vector values) {
  values += partners_at<kDistance>(values);
  if constexpr (kDistance == 1) {
    return +values[0];
  } else {
    return sum_of_lanes<Vector, kDistance / 2>(values);
  }
}

// The lanes whose number has this bit come from `b`, and the others from `a`.
template <int kBit, size_t... kLane>
FLP_INLINE U32 blend_by_bit(U32 a, U32 b, std::index_sequence<kLane...> /*lanes*/) {
  return U32{((kLane & kBit) != 0 ? b[kLane] : a[kLane])...};
}

// Lane i of the result joins the lanes of vector i. Each step halves the lanes that a vector has
// left, and packs two vectors into one. Each of `vectors` may be the join of kPacked already.
template <U32 (*kJoin)(U32, U32), int kCount = kLanes, int kPacked = 1>
FLP_INLINE U32 join_lanes(const U32* vectors) {
  if constexpr (kCount == kPacked) {
    return *vectors;
  } else {
    constexpr int kHalf = kCount / 2;
    const U32 a = join_lanes<kJoin, kHalf, kPacked>(vectors);
    const U32 b = join_lanes<kJoin, kHalf, kPacked>(vectors + kHalf / kPacked);
    const auto lanes = std::make_index_sequence<kLanes>();
    return kJoin(blend_by_bit<kHalf>(a, b, lanes),
                 partners_at<kHalf>(blend_by_bit<kHalf>(b, a, lanes)));
  }
}

FLP_INLINE U32 add_lanes(U32 a, U32 b) { return a + b; }
FLP_INLINE U32 larger_lanes(U32 a, U32 b) { return max(a, b); }
FLP_INLINE U32 add_floats(U32 a, U32 b) { return as<U32>(as<F32>(a) + as<F32>(b)); }
FLP_INLINE U32 larger_floats(U32 a, U32 b) { return as<U32>(max(as<F32>(a), as<F32>(b))); }

template <size_t... kLane>
FLP_INLINE U16 narrow_to_words(U16 a, U16 b, std::index_sequence<kLane...> /*lanes*/) {
  return U16{a[2 * kLane]..., b[2 * kLane]...};
}

// The low word of each lane, in order.
FLP_INLINE U16 narrow_to_words(I32 a, I32 b) {
  return narrow_to_words(as<U16>(a), as<U16>(b), std::make_index_sequence<kLanes>());
}

// Sign-extended parts of each 16-bit and 32-bit lane.
FLP_INLINE U16 even_bytes(U32 lanes) { return as<U16>(as<I16>(as<U16>(lanes) << 8) >> 8); }
FLP_INLINE U16 odd_bytes(U32 lanes) { return as<U16>(as<I16>(lanes) >> 8); }
FLP_INLINE I32 low_words(U32 lanes) { return as<I32>(lanes << 16) >> 16; }
FLP_INLINE I32 high_words(U32 lanes) { return as<I32>(lanes) >> 16; }

FLP_INLINE I32 magnitude_bits(F32 value) { return as<I32>(value) & 0x7FFFFFFF; }
FLP_INLINE F32 abs(F32 value) { return as<F32>(magnitude_bits(value)); }
FLP_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

// The three roundings take magnitudes under 2^22.
FLP_INLINE I32 round_nearest(F32 value) {
  return as<I32>(as<U32>(value + kRoundingShift) - bits_of(kRoundingShift));
}

FLP_INLINE I32 floor(F32 value) {
  const I32 nearest = round_nearest(value);
  return nearest + (to_float(nearest) > value);  // a true comparison is -1
}

FLP_INLINE I32 ceil(F32 value) { return -floor(-value); }

FLP_END_SET_CODE
