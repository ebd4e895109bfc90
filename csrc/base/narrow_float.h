// float16, bfloat16 and fp8 conversions, rounding to nearest even. They select rather than branch,
// so that loops over them vectorize.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace fakelowp {

constexpr float kHalfMax = 65504.0F;
constexpr float kHalfMinNormal = 0x1p-14F;

constexpr uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// By its bits, so that a subnormal counts whatever the flush-to-zero setting.
constexpr bool is_positive_and_finite(float value) { return bits_of(value) - 1 < 0x7F7FFFFFU; }

constexpr uint32_t select_bits(bool condition, uint32_t if_true, uint32_t if_false) {
  const uint32_t mask = condition ? ~0U : 0U;
  return (if_true & mask) | (if_false & ~mask);
}

inline float half_to_float(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const int32_t magnitude = half & 0x7FFF;
  const uint32_t rebias = select_bits(magnitude >= 0x7C00, 224U << 23, 112U << 23);
  const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) + rebias;
  const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  return float_of(sign | select_bits(magnitude < 0x400, subnormal, normal));
}

inline uint16_t float_to_half(float value) {
  const uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
  const uint32_t magnitude = bits_of(value) & 0x7FFFFFFFU;
  const uint32_t normal = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  // The last place of 0.5 is the spacing of float16 subnormals, so the addition does the rounding.
  const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  uint32_t half = select_bits(magnitude < bits_of(kHalfMinNormal), subnormal, normal);
  half = select_bits(magnitude >= bits_of(65536.0F), 0x7C00U, half);
  half = select_bits(magnitude > 0x7F800000U, 0x7E00U, half);
  return static_cast<uint16_t>(sign | half);
}

inline float bfloat_to_float(uint16_t bfloat) { return float_of(uint32_t{bfloat} << 16); }

inline uint16_t float_to_bfloat(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return static_cast<uint16_t>(select_bits((bits & 0x7FFFFFFFU) > 0x7F800000U, 0x7FC0U, rounded));
}

// Saturates at the code `kLargest`, infinities too.
template <int kFractionBits, int kMinExponent, uint32_t kLargest>
uint8_t float_to_fp8(float value) {
  constexpr int kDropped = 23 - kFractionBits;
  constexpr float kShift =
      float_of((127 + kMinExponent + kDropped) << 23);  // as 0.5 is for float16
  const uint32_t magnitude = bits_of(value) & 0x7FFFFFFFU;
  const uint32_t half_place = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1U);
  const uint32_t normal = (magnitude - ((126U + kMinExponent) << 23) + half_place) >> kDropped;
  const uint32_t subnormal = bits_of(float_of(magnitude) + kShift) - bits_of(kShift);
  const uint32_t code = select_bits(magnitude < (127U + kMinExponent) << 23, subnormal, normal);
  const uint32_t sign = bits_of(value) >> 31 << 7;
  return sign | select_bits(magnitude > 0x7F800000U, 0x7FU, std::min(code, kLargest));
}

inline uint8_t float_to_e4m3(float value) { return float_to_fp8<3, -6, 0x7E>(value); }
inline uint8_t float_to_e5m2(float value) { return float_to_fp8<2, -14, 0x7B>(value); }

// e5m2 is the top byte of a float16. e4m3 is 256 times the float16 that has the same fields.
inline float e5m2_to_float(uint8_t code) { return half_to_float(code << 8); }

inline float e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  return half_to_float((code & 0x80U) << 8 |
                       select_bits(magnitude == 0x7F, 0x7E00U, magnitude << 7)) *
         256;
}

// As an integer, in which infinity and then NaN rank above every finite value.
inline uint32_t largest_magnitude_bits(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, static_cast<int32_t>(bits_of(values[i]) & 0x7FFFFFFFU));
  }
  return largest;
}

// Caffe2's clamp: NaN becomes the largest float16.
inline float clamp_to_half_range(float value) {
  const float capped = value < kHalfMax ? value : kHalfMax;
  return capped > -kHalfMax ? capped : -kHalfMax;
}

// Adding this to a float under 2^22 in magnitude rounds it to an integer, ties to even.
constexpr float kRoundingShift = 0x1.8p23F;

inline float round_to_integer(float value) { return (value + kRoundingShift) - kRoundingShift; }

}  // namespace fakelowp
