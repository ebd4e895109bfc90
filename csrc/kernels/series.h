// The constants of generic/elementary.h. Coefficients start at the constant term, and each series
// is cut where its error is under 2^-36.
#pragma once

#include <array>
#include <cstddef>

namespace fakelowp {

// 1 / first!, then sign / (first + step)!, and so on.
template <size_t kCount>
consteval std::array<double, kCount> inverse_factorials(int first, int step, double sign) {
  std::array<double, kCount> terms{};
  for (size_t i = 0; i < kCount; ++i) {
    double factorial = 1;
    for (int n = 2; n <= first + static_cast<int>(i) * step; ++n) factorial *= n;
    terms[i] = (i % 2 == 0 ? 1 : sign) / factorial;
  }
  return terms;
}

// 1, sign / 3, 1 / 5, and so on.
template <size_t kCount>
consteval std::array<double, kCount> inverse_odd_numbers(double sign) {
  std::array<double, kCount> terms{};
  for (size_t i = 0; i < kCount; ++i) {
    terms[i] = (i % 2 == 0 ? 1 : sign) / static_cast<double>(2 * i + 1);
  }
  return terms;
}

constexpr auto kExpm1Series = inverse_factorials<10>(1, 1, 1);
constexpr auto kSinSeries = inverse_factorials<7>(1, 2, -1);
constexpr auto kCosSeries = inverse_factorials<7>(0, 2, -1);
constexpr auto kAtanhSeries = inverse_odd_numbers<8>(1);
constexpr auto kAtanSeries = inverse_odd_numbers<13>(-1);

// erf(x) / x for |x| up to 4, in powers of x^2 / 8 - 1. It interpolates at Chebyshev's points.
constexpr std::array kErfFit = {0.3535309956434,    -0.1765762332142,    0.1316751168664,
                                -0.1077104489092,   0.09020899618649,    -0.07472772838179,
                                0.05988686028234,   -0.04576646341077,   0.03306107327041,
                                -0.02246626395781,  0.01434721843834,    -0.008629832321732,
                                0.004861253792185,  -0.002530673159529,  0.001277078154857,
                                -0.000672796587465, 0.0002951337336687,  -7.246203148892e-05,
                                3.298166514361e-05, -3.668349630368e-05, 1.287358582613e-05};

// 2 / pi is the sum of these, which have 24 bits each. That is enough for the largest float32.
constexpr std::array kTwoOverPi = {0x1.45f306p-1,   0x1.b93910p-26,  0x1.529fc0p-52,
                                   0x1.3abe88p-75,  0x1.ea69bap-97,  0x1.81b6c4p-121,
                                   0x1.2b3278p-145, 0x1.0e4104p-170, 0x1.fca2c6p-193};

}  // namespace fakelowp
