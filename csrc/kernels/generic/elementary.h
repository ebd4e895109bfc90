// The elementary functions of float32 values. A library's differ from one CPU to the next.
//
// Softmax spends its time in `exp`, so that one stays in float32. The others are short series in
// float64, rounded once. They are then all but correctly rounded, so log2(8) is 3, and a model that
// picks a bucket by a logarithm picks the one that its authors meant.
// torch_fakelowp/reference/elementary.py has the same steps.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "kernels/generic/functions.h"
#include "kernels/row_arguments.h"
#include "kernels/series.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

FLP_INLINE F32 exp(F32 x) {
  static constexpr float kSeries[] = {1,         1,          1.0F / 2,   1.0F / 6,
                                      1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040};
  constexpr float kLeast = -104;  // below it, the result rounds to 0
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  constexpr auto kItsError = static_cast<float>(std::numbers::ln2 - kLn2);
  const F32 bounded = min(splat(89.0F), max(splat(kLeast), x));
  const I32 power = round_nearest(bounded * std::numbers::log2e_v<float>);
  const F32 whole = to_float(power);
  const F32 rest = fma(whole, splat(-kItsError), fma(whole, splat(-kLn2), bounded));
  // The power of two comes in halves, since it may be out of range where the result is not. A
  // masked score gets a factor of 0, because a product that underflows is slow on some processors.
  const auto first = as<F32>((as<U32>(power >> 1) + 127) << 23);
  const auto second = as<F32>((as<U32>(power - (power >> 1)) + 127) << 23);
  return polynomial(kSeries, rest) * first * (x < kLeast ? F32{} : second);
}

FLP_INLINE F32 rsqrt(F32 x) { return 1.0F / sqrt(x); }

// The rest work on half as many lanes, of float64.

using F64 = double __attribute__((vector_size(kVectorBytes)));
using U64 = uint64_t __attribute__((vector_size(kVectorBytes)));

// Adding this to a double under 2^51 in magnitude rounds it to an integer, which is then in the low
// bits.
constexpr double kWideRoundingShift = 0x1.8p52;
constexpr uint64_t kWideSign = uint64_t{1} << 63;
constexpr double kPi = std::numbers::pi;

FLP_INLINE F64 wide(double value) { return value - F64{}; }
FLP_INLINE F64 abs(F64 x) { return as<F64>(as<U64>(x) & ~kWideSign); }
FLP_INLINE F64 with_sign_of(F64 sign, F64 x) {
  return as<F64>(as<U64>(abs(x)) | (as<U64>(sign) & kWideSign));
}
FLP_INLINE F64 nearest_integer(F64 x) { return (x + kWideRoundingShift) - kWideRoundingShift; }

template <size_t kCount>
FLP_INLINE F64 polynomial(const std::array<double, kCount>& coefficients, F64 x) {
  F64 sum = wide(coefficients[kCount - 1]);
  FLP_UNROLL for (size_t i = kCount - 1; i > 0; --i) sum = sum * x + coefficients[i - 1];
  return sum;
}

// 2^t - kLess, without cancellation near 0.
template <int kLess>
FLP_INLINE F64 exp2_less(F64 t) {
  const F64 bounded = min(wide(200), max(wide(-200), t));  // far beyond float32's range
  const F64 power = as<F64>((as<U64>(bounded + kWideRoundingShift) + 1023) << 52);
  const F64 rest = (bounded - nearest_integer(bounded)) * std::numbers::ln2;
  return power * (rest * polynomial(kExpm1Series, rest)) + (power - kLess);
}

FLP_INLINE F64 exp2(F64 x) { return exp2_less<0>(x); }
FLP_INLINE F64 expm1(F64 x) { return with_sign_of(x, exp2_less<1>(x * std::numbers::log2e)); }

// With x = m * 2^e and m near 1, ln m is 2 atanh((m - 1) / (m + 1)).
FLP_INLINE F64 log2(F64 x) {
  const U64 biased = as<U64>(x * std::numbers::sqrt2) >> 52;
  const F64 exponent = as<F64>(biased | as<U64>(wide(0x1p52))) - (0x1p52 + 1023);
  const F64 m = x * as<F64>((2046 - biased) << 52);
  const F64 s = (m - 1) / (m + 1);
  const F64 y = exponent + s * polynomial(kAtanhSeries, s * s) * (2 * std::numbers::log2e);
  return x > 0 ? (x < INFINITY ? y : x) : x == 0 ? wide(-INFINITY) : wide(NAN);
}

FLP_INLINE F64 log(F64 x) { return log2(x) * std::numbers::ln2; }
FLP_INLINE F64 log10(F64 x) { return log(x) * std::numbers::log10e; }
FLP_INLINE F64 log1p(F64 x) { return abs(x) < 0x1p-20 ? x * (1 - x * 0.5) : log(1 + x); }

// With the special cases of C's.
FLP_INLINE F64 pow(F64 x, F64 y) {
  const F64 bounded = min(wide(0x1p50), abs(y));  // any larger float32 is even too
  const F64 magnitude = ((y == 0) | (abs(x) == 1)) ? wide(1) : exp2(y * log2(abs(x)));
  const U64 sign_if_odd = as<U64>(x) & (as<U64>(bounded + kWideRoundingShift) << 63);
  const F64 by_fraction = ((x < 0) & (x > -INFINITY)) ? wide(NAN) : magnitude;
  return nearest_integer(bounded) == bounded ? as<F64>(as<U64>(magnitude) | sign_if_odd)
                                             : by_fraction;
}

// An angle as whole quarter turns, and the sine and cosine of the rest.
struct Turns {
  // Payne and Hanek's reduction. A float32 times 24 bits of 2 / pi is exact, and so its whole turns
  // can be dropped before they crowd out the fraction.
  FLP_INLINE explicit Turns(F64 x) {
    constexpr size_t kPartsForSmallAngles = 4;
    const auto is_small = abs(x) < 0x1p20;
    const size_t parts =
        any_negative(as<I32>(~is_small)) ? kTwoOverPi.size() : kPartsForSmallAngles;
    F64 whole = {};
    F64 fraction = abs(x) * 0;  // NaN for an infinity
    for (size_t i = 0; i < parts; ++i) {
      F64 part = x * kTwoOverPi[i];
      if (i >= kPartsForSmallAngles) part = is_small ? F64{} : part;
      fraction += abs(part) < 0x1p50 ? part - 4 * nearest_integer(part * 0.25) : F64{};
      whole += nearest_integer(fraction);
      fraction -= nearest_integer(fraction);
    }
    const F64 rest = x == 0 ? x : fraction * (kPi / 2);
    quarters = as<U64>(whole + kWideRoundingShift);
    sine = rest * polynomial(kSinSeries, rest * rest);
    cosine = polynomial(kCosSeries, rest * rest);
  }

  FLP_INLINE F64 sine_after(uint64_t more_quarters) const {
    const U64 total = quarters + more_quarters;
    return as<F64>(as<U64>((total & 1) == 0 ? sine : cosine) ^ (total >> 1 << 63));
  }

  U64 quarters;
  F64 sine;
  F64 cosine;
};

FLP_INLINE F64 sin(F64 x) { return Turns(x).sine_after(0); }
FLP_INLINE F64 cos(F64 x) { return Turns(x).sine_after(1); }

FLP_INLINE F64 tan(F64 x) {
  const Turns turns(x);
  return turns.sine_after(0) / turns.sine_after(1);
}

// The angle is measured from the nearest multiple of 45 degrees.
FLP_INLINE F64 atan(F64 x) {
  const F64 slope = abs(x);
  const auto is_flat = slope < std::numbers::sqrt2 - 1;
  const auto is_steep = slope > std::numbers::sqrt2 + 1;
  const F64 t = is_flat ? slope : is_steep ? -1 / slope : (slope - 1) / (slope + 1);
  const F64 origin = is_flat ? F64{} : is_steep ? wide(kPi / 2) : wide(kPi / 4);
  return with_sign_of(x, origin + t * polynomial(kAtanSeries, t * t));
}

FLP_INLINE F64 atan2(F64 y, F64 x) {
  const F64 if_alike = y == 0 ? F64{} : wide(1);  // for two zeros, and two infinities
  const F64 angle = atan(abs(y) == abs(x) ? if_alike : abs(y / x));
  return with_sign_of(y, with_sign_of(x, wide(1)) < 0 ? kPi - angle : angle);
}

// From 4 on, it rounds to 1.
FLP_INLINE F64 erf(F64 x) {
  const F64 bounded = min(wide(4), max(wide(-4), x));
  return bounded * polynomial(kErfFit, bounded * bounded * 0.125 - 1);
}

// A vector of float32 is two of float64.
struct Widened {
  using Half = float __attribute__((vector_size(kVectorBytes / 2)));
  struct Halves {
    Half low;
    Half high;
  };

  FLP_INLINE static Widened from(F32 x) {
    const auto [low, high] = as<Halves>(x);
    return {__builtin_convertvector(low, F64), __builtin_convertvector(high, F64)};
  }
  FLP_INLINE F32 rounded() const {
    return as<F32>(Halves{__builtin_convertvector(low, Half), __builtin_convertvector(high, Half)});
  }

  F64 low;
  F64 high;
};

template <F64 (*kFunction)(F64)>
FLP_INLINE F32 in_float64(F32 x) {
  const auto [low, high] = Widened::from(x);
  return Widened{kFunction(low), kFunction(high)}.rounded();
}

template <F32 (*kFunction)(F32)>
void evaluate_unary(ElementaryArgs args) {
  for (int64_t k = 0; k < args.count; k += kLanes) {
    store_first(args.y + k, kFunction(load_first(args.x + k, args.count - k)), args.count - k);
  }
}

template <F64 (*kFunction)(F64, F64)>
void evaluate_binary(ElementaryArgs args) {
  for (int64_t k = 0; k < args.count; k += kLanes) {
    const auto x = Widened::from(load_first(args.x + k, args.count - k));
    const auto other = Widened::from(load_first(args.other + k, args.count - k));
    const Widened y{kFunction(x.low, other.low), kFunction(x.high, other.high)};
    store_first(args.y + k, y.rounded(), args.count - k);
  }
}

inline void evaluate(Elementary function, const ElementaryArgs& args) {
  switch (function) {
    case Elementary::kSqrt: return evaluate_unary<sqrt>(args);
    case Elementary::kRsqrt: return evaluate_unary<rsqrt>(args);
    case Elementary::kExp: return evaluate_unary<exp>(args);
    case Elementary::kExp2: return evaluate_unary<in_float64<exp2>>(args);
    case Elementary::kExpm1: return evaluate_unary<in_float64<expm1>>(args);
    case Elementary::kLog: return evaluate_unary<in_float64<log>>(args);
    case Elementary::kLog2: return evaluate_unary<in_float64<log2>>(args);
    case Elementary::kLog10: return evaluate_unary<in_float64<log10>>(args);
    case Elementary::kLog1p: return evaluate_unary<in_float64<log1p>>(args);
    case Elementary::kSin: return evaluate_unary<in_float64<sin>>(args);
    case Elementary::kCos: return evaluate_unary<in_float64<cos>>(args);
    case Elementary::kTan: return evaluate_unary<in_float64<tan>>(args);
    case Elementary::kAtan: return evaluate_unary<in_float64<atan>>(args);
    case Elementary::kErf: return evaluate_unary<in_float64<erf>>(args);
    case Elementary::kPow: return evaluate_binary<pow>(args);
    case Elementary::kAtan2: return evaluate_binary<atan2>(args);
  }
}

FLP_END_SET_CODE
