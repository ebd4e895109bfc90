// Complex numbers, which models use for rotary positions and for spectra.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <numbers>

#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

// A transform is a product with its matrix, which is worth its time and memory only up to here.
constexpr int64_t kLongestTransform = 4096;

struct Complex {
  static Complex from(const Tensor& x) {
    if (!x.is_complex()) return {x, at::zeros_like(x)};
    return {at::real(x), at::imag(x.resolve_conj())};
  }

  Tensor real;
  Tensor imaginary;
};

// The first `outputs` terms of the Fourier transform of this length. x may be shorter.
Complex transform(const Complex& x, int64_t dim, int64_t length, int64_t outputs, bool is_forward) {
  const Tensor steps = at::arange(length, at::kLong);
  const Tensor turns =
      at::where(2 * steps > length, steps - length, steps).to(at::kDouble) / length;
  const Tensor angles = (turns * (is_forward ? -2 : 2) * std::numbers::pi).to(at::kFloat);
  const Tensor places =
      at::outer(steps.narrow_symint(0, 0, x.real.sym_size(dim)), steps.narrow(0, 0, outputs)) %
      length;
  const auto times = [&](const Tensor& part, const Tensor& factors) {
    return at::matmul(part.movedim(dim, -1), factors.take(places)).movedim(-1, dim);
  };
  const Tensor cos = angles.cos();
  const Tensor sin = angles.sin();
  return {times(x.real, cos) - times(x.imaginary, sin),
          times(x.real, sin) + times(x.imaginary, cos)};
}

// A real signal has only half a spectrum along its last axis.
enum class Half : uint8_t { kNone, kOutput, kInput };

Tensor fourier(const Tensor& given, Sizes dims, int64_t normalization, bool is_forward,
               Half half = Half::kNone, int64_t real_length = 0) {
  if (c10::toRealValueType(given.scalar_type()) != at::kFloat) return kDeclined;
  Complex x = Complex::from(given);
  double count = 1;
  for (const int64_t dim : dims) {
    const Half own = dim == dims.back() ? half : Half::kNone;
    const int64_t length =
        own == Half::kInput ? real_length : given.sym_size(dim).guard_int(__FILE__, __LINE__);
    if (length > kLongestTransform) return kDeclined;
    if (own ==
        Half::kInput) {  // each term stands for its mirror image too, unless it is that itself
      const Tensor terms = at::arange(length / 2 + 1, at::kLong);
      const Tensor copies = 1 + (2 * terms % length != 0);
      for (Tensor* part : {&x.real, &x.imaginary}) {
        *part = (part->movedim(dim, -1).narrow(-1, 0, length / 2 + 1) * copies).movedim(-1, dim);
      }
    }
    x = transform(x, dim, length, own == Half::kOutput ? length / 2 + 1 : length, is_forward);
    count *= static_cast<double>(length);
  }
  const double divisor = normalization == 0 ? 1 : normalization == 1 ? std::sqrt(count) : count;
  if (half == Half::kInput) return (x.real / divisor).contiguous();
  return at::complex(x.real / divisor, x.imaginary / divisor).contiguous();
}

}  // namespace

void add_complex(Table& table) {
  using enum Takes;
  table.add("polar", kFloats, [](const Tensor& length, const Tensor& angle) {
    if (length.scalar_type() != angle.scalar_type()) return kDeclined;
    return at::complex(length * angle.cos(), length * angle.sin());
  });
  // Real operands never get here, since those are kept.
  table.add("mul.Tensor", kAnyType, [](const Tensor& x, const Tensor& other) {
    const at::ScalarType dtype = at::result_type(x, other);
    const auto [a, b] = Complex::from(x.to(dtype));
    const auto [c, d] = Complex::from(other.to(dtype));
    return at::complex(a * c - b * d, a * d + b * c);
  });
  table.add("abs", kAnyType, [](const Tensor& x) {
    const auto [a, b] = Complex::from(x);
    const Tensor larger = at::maximum(a.abs(), b.abs());
    const Tensor ratio = (at::minimum(a.abs(), b.abs()) / larger).nan_to_num();
    return larger * (1 + ratio * ratio).sqrt();
  });
  table.add("_fft_c2c", kAnyType,
            [](const Tensor& x, Sizes dims, int64_t normalization, bool is_forward) {
              return fourier(x, dims, normalization, is_forward);
            });
  table.add("_fft_r2c", kAnyType,
            [](const Tensor& x, Sizes dims, int64_t normalization, bool is_one_sided) {
              return fourier(x, dims, normalization, true,
                             is_one_sided ? Half::kOutput : Half::kNone);
            });
  table.add("_fft_c2r", kAnyType,
            [](const Tensor& x, Sizes dims, int64_t normalization, int64_t length) {
              return fourier(x, dims, normalization, false, Half::kInput, length);
            });
}

}  // namespace fakelowp::ops::exact
