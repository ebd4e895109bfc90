// Elementwise functions, and ranges of numbers.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <numbers>

#include "kernels/series.h"
#include "ops/exact/mode.h"
#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

Tensor elementary(const Tensor& x, const char* function, const OptionalTensor& other = {}) {
  static const Ours op("elementary");
  return op(x, function, other);
}

Tensor binary(const Tensor& x, const char* function, const Tensor& other) {
  const std::vector<Tensor> both = at::broadcast_tensors({x, other});
  return elementary(both[0], function, both[1]);
}

Tensor activation(const Tensor& x, const char* function) {
  static const Ours op("apply_function");
  return op(x, function);
}

// A few models take the angles of their positions in float64. This is sin(x + quarters * pi / 2).
Tensor wide_sine(const Tensor& x, int64_t quarters) {
  // The last three bits of this are 0, so its first multiples are exact, as fmod always is.
  constexpr double kQuarterTurn = std::numbers::pi / 2;
  constexpr double kItsError = 0x1.1a62633145c07p-54;
  const Tensor turn = x.fmod(4 * kQuarterTurn);
  const Tensor whole = (turn / kQuarterTurn).round();
  const Tensor near = turn - whole * kQuarterTurn;
  const Tensor rest = near - ((x - near) / kQuarterTurn).round() * kItsError;
  const Tensor square = rest * rest;
  const auto series = [&](const auto& terms) {
    Tensor sum = at::zeros_like(x);
    for (auto term = terms.rbegin(); term != terms.rend(); ++term) sum = sum * square + *term;
    return sum;
  };
  const Tensor quadrant = (whole + quarters).remainder(4);
  const Tensor y = at::where(quadrant.remainder(2) == 0,
                             at::where(x == 0, x, rest * series(inverse_factorials<10>(1, 2, -1))),
                             series(inverse_factorials<10>(0, 2, -1)));
  const OutsideMode outside;
  return at::where(x.abs() < 0x1p50, at::where(quadrant < 2, y, -y),
                   quarters == 0 ? x.sin() : x.cos());
}

// With these exponents, a norm that is written with `pow` equals ours.
Tensor power_by_number(const Tensor& x, const Scalar& exponent) {
  const double given = exponent.isSymbolic() ? NAN : exponent.toDouble();
  if (given == 2) return x * x;
  if (given == 3) return x * x * x;
  if (given == 0.5) return x.sqrt();
  if (given == -0.5) return x.rsqrt();
  if (given == -1) return x.reciprocal();
  return binary(x, "pow", at::scalar_tensor(exponent, x.options()));
}

void add_powers(Table& table) {
  table.add("pow.Tensor_Scalar", Takes::kAnyType, [](const Tensor& x, const Scalar& exponent) {
    const at::ScalarType dtype = at::result_type(x, exponent);
    return is_served(dtype) ? power_by_number(x.to(at::kFloat), exponent).to(dtype) : kDeclined;
  });
  table.add("pow.Tensor_Tensor", Takes::kAnyType, [](const Tensor& x, const Tensor& exponent) {
    const at::ScalarType dtype = at::result_type(x, exponent);
    return is_served(dtype) ? binary(x.to(at::kFloat), "pow", exponent.to(at::kFloat)).to(dtype)
                            : kDeclined;
  });
  table.add("pow.Scalar", Takes::kAnyType, [](const Scalar& base, const Tensor& exponent) {
    const at::ScalarType dtype = at::result_type(base, exponent);
    if (!is_served(dtype)) return kDeclined;
    const Tensor floats = exponent.to(at::kFloat);
    return binary(at::full_like(floats, base), "pow", floats).to(dtype);
  });
}

void add_activations(Table& table) {
  using enum Takes;
  for (const char* name : {"tanh", "sigmoid"}) {
    table.add(name, kNumbers, [name](const Tensor& x) { return activation(x, name); });
  }
  table.add("silu", kFloats, [](const Tensor& x) { return activation(x, "silu"); });
  table.add("gelu", kFloats, [](const Tensor& x, std::string_view approximate) {
    if (approximate == "tanh") return activation(x, "gelu_tanh");
    return approximate == "none" ? activation(x, "gelu") : kDeclined;
  });
  table.add("glu", kFloat32, [](const Tensor& x, int64_t dim) {
    if (x.dim() == 0 || x.sym_size(dim) % 2 != 0) return kDeclined;
    const std::vector<Tensor> halves = x.chunk(2, dim);
    return halves[0] * halves[1].sigmoid();
  });
  table.add("softplus", kFloat32, [](const Tensor& x, const Scalar& beta, const Scalar& threshold) {
    const Tensor scaled = x * beta;
    return at::where(scaled > threshold, x, scaled.exp().log1p() / beta);
  });
  table.add("mish", kFloat32, [](const Tensor& x) { return x * x.exp().log1p().tanh(); });
  table.add("log_sigmoid", kFloat32, [](const Tensor& x) {
    return (x.clamp_max(0) - (-x.abs()).exp().log1p()).contiguous();
  });
  table.add(
      "elu", kFloat32,
      [](const Tensor& x, const Scalar& alpha, const Scalar& scale, const Scalar& input_scale) {
        return at::where(x > 0, x, (x * input_scale).expm1() * alpha) * scale;
      });
  table.add("celu", kFloat32, [](const Tensor& x, const Scalar& alpha) {
    return alpha.equal(0) ? kDeclined : at::elu(x, alpha, 1, 1 / alpha.toDouble());
  });
  table.add("logit", kNumbers, [](const Tensor& x, std::optional<double> eps) {
    const Tensor p = eps && *eps >= 0 ? x.clamp(*eps, 1 - *eps) : x;
    return (p / (1 - p)).log();
  });
}

void add_inverse_functions(Table& table) {
  using enum Takes;
  const auto other_leg = [](const Tensor& x) { return ((1 - x) * (1 + x)).sqrt(); };
  table.add("asin", kNumbers, [=](const Tensor& x) { return x.atan2(other_leg(x)); });
  table.add("acos", kNumbers, [=](const Tensor& x) { return other_leg(x).atan2(x); });
  table.add("atanh", kNumbers, [](const Tensor& x) { return (x.log1p() - (-x).log1p()) / 2; });
}

// From the nearer end, so that the weights 0 and 1 give the ends themselves.
Tensor between(const Tensor& start, const Tensor& end, const Tensor& weight) {
  const Tensor span = end - start;
  return at::where(weight.abs() < 0.5, start + weight * span, end - (1 - weight) * span);
}

// torch's vector kernels round some of these products with their sums, and its scalar ones do not.
void add_multiply_adds(Table& table) {
  using enum Takes;
  for (const int sign : {1, -1}) {
    table.add(sign > 0 ? "add.Tensor" : "sub.Tensor", kAnyType,
              [sign](const Tensor& x, const Tensor& other, const Scalar& alpha) {
                const at::ScalarType dtype = at::result_type(x, other);
                if (!at::isFloatingType(dtype)) return kDeclined;
                const at::ScalarType wide = at::promoteTypes(dtype, at::kFloat);
                return (x.to(wide) + other.to(wide) * alpha * sign).to(dtype);
              });
  }
  table.add("addcmul", kFloat32,
            [](const Tensor& x, const Tensor& a, const Tensor& b, const Scalar& value) {
              return x + a * value * b;
            });
  table.add("addcdiv", kFloat32,
            [](const Tensor& x, const Tensor& a, const Tensor& b, const Scalar& value) {
              return x + a * value / b;
            });
  table.add("lerp.Tensor", kFloat32, [](const Tensor& x, const Tensor& end, const Tensor& weight) {
    return between(x, end, weight);
  });
  table.add("lerp.Scalar", kFloat32, [](const Tensor& x, const Tensor& end, const Scalar& weight) {
    return between(x, end, at::scalar_tensor(weight, x.options()));
  });
}

Tensor counting_in_float64(const SymInt& count) {
  return at::arange(count, at::kLong).to(at::kDouble);
}

// torch starts each vector of a range anew, so its last bits depend on the vector's width.
Tensor range(const Scalar& start, const Scalar& end, const Scalar& step, OptionalType given) {
  const bool has_floats =
      start.isFloatingPoint() || end.isFloatingPoint() || step.isFloatingPoint();
  const at::ScalarType dtype =
      given.value_or(has_floats ? at::get_default_dtype_as_scalartype() : at::kLong);
  if (!at::isFloatingType(dtype)) return kDeclined;
  const OutsideMode outside;
  const SymInt count = at::arange(start, end, step, at::kDouble).sym_size(0);
  return (counting_in_float64(count) * step + start).to(dtype);
}

void add_ranges(Table& table) {
  using enum Takes;
  table.add("arange", kAnyType,
            [](const Scalar& end, OptionalType dtype) { return range(0, end, 1, dtype); });
  table.add("arange.start", kAnyType,
            [](const Scalar& start, const Scalar& end, OptionalType dtype) {
              return range(start, end, 1, dtype);
            });
  table.add("arange.start_step", kAnyType,
            [](const Scalar& start, const Scalar& end, const Scalar& step, OptionalType dtype) {
              return range(start, end, step, dtype);
            });
  table.add("linspace", kAnyType,
            [](const Scalar& start, const Scalar& end, int64_t steps, OptionalType given) {
              const at::ScalarType dtype = given.value_or(at::get_default_dtype_as_scalartype());
              if (!at::isFloatingType(dtype) || start.isComplex() || end.isComplex() || steps < 0)
                return kDeclined;
              return between(at::scalar_tensor(start, at::kDouble),
                             at::scalar_tensor(end, at::kDouble),
                             counting_in_float64(steps) / std::max<int64_t>(steps - 1, 1))
                  .to(dtype);
            });
}

}  // namespace

void add_functions(Table& table) {
  // Even sqrt needs a form, since MKL's is not correctly rounded.
  for (const char* name : {"sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p",
                           "tan", "atan", "erf"}) {
    table.add(name, Takes::kNumbers, [name](const Tensor& x) { return elementary(x, name); });
  }
  for (const auto& [name, quarters] : {std::pair("sin", 0), std::pair("cos", 1)}) {
    table.add(name, Takes::kAnyType, [name = name, quarters = quarters](const Tensor& x) {
      const at::ScalarType dtype = at::result_type(x, 1.0);
      if (dtype == at::kDouble) return wide_sine(x.to(dtype), quarters);
      return is_served(dtype) ? elementary(x.to(at::kFloat), name).to(dtype) : kDeclined;
    });
  }
  table.add("atan2", Takes::kNumbers,
            [](const Tensor& y, const Tensor& x) { return binary(y, "atan2", x); });
  table.add("logaddexp", Takes::kFloat32, [](const Tensor& a, const Tensor& b) {
    const Tensor distance = at::where(a == b, 0, (a - b).abs());  // two infinities are not apart
    return at::maximum(a, b) + (-distance).exp().log1p();
  });
  table.add("div.Tensor_mode", Takes::kFloat32,
            [](const Tensor& x, const Tensor& y, std::optional<std::string_view> mode) {
              return x.div(y, mode);
            });
  table.add("floor_divide", Takes::kFloat32,
            [](const Tensor& x, const Tensor& y) { return x.floor_divide(y); });
  add_powers(table);
  add_inverse_functions(table);
  add_activations(table);
  add_multiply_adds(table);
  add_ranges(table);
}

}  // namespace fakelowp::ops::exact
