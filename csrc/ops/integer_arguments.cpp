#include "ops/integer_arguments.h"

#include "base/float_environment.h"
#include "base/narrow_float.h"
#include "ops/options.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

Dtype weight_dtype(const Tensor& weight) {
  if (weight.scalar_type() == at::kChar) return Dtype::kInt8;
  if (weight.scalar_type() == at::kByte) return Dtype::kUInt8;
  if (weight.is_floating_point()) return floating_dtype(weight, "weight");
  fail("weight is ", dtype_name(weight), ", expected a floating-point type, int8 or uint8");
}

}  // namespace

WeightArguments::WeightArguments(const Tensor& weight, const OptionalTensor& scale,
                                 const OptionalTensor& zero_point)
    : source_{view_weight(weight, weight_dtype(weight))} {
  const ForkSafeAten fork_safe;
  if (scale && scale->defined()) {
    const IeeeArithmetic ieee;
    const Tensor flat = scale->reshape({1, scale->numel()});
    scales_ = empty({flat.numel()}, at::kFloat);
    read_floats(view_matrix(flat, floating_dtype(flat, "scale")), {0, 1}, {0, flat.numel()},
                scales_.mutable_data_ptr<float>(), 0);
    source_.scales = std::span(scales_.const_data_ptr<float>(), scales_.numel());
  }
  if (zero_point && zero_point->defined()) {
    if (!at::isIntegralType(zero_point->scalar_type(), /*includeBool=*/false)) {
      fail("zero_point is ", dtype_name(*zero_point), ", expected an integer type");
    }
    zero_points_ = zero_point->to(at::kLong).contiguous();
    source_.zero_points = std::span(zero_points_.const_data_ptr<int64_t>(), zero_points_.numel());
  }
}

Quantization checked_quantization(const char* name, double scale, int64_t zero_point) {
  const float rounded = to_float32(scale);
  require(is_positive_and_finite(rounded), name, "_scale is ", scale,
          ", expected a positive finite float32");
  require(zero_point >= 0 && zero_point <= UINT8_MAX, name, "_zero_point is ", zero_point,
          ", expected 0 to 255");
  return {rounded, static_cast<int32_t>(zero_point)};
}

}  // namespace fakelowp::ops
