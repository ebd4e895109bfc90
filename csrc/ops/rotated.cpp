#include "drivers/rotated.h"
#include "ops/options.h"
#include "ops/registration.h"
#include "ops/straight_through.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"
#include "quant/rotation.h"

namespace fakelowp::ops {
namespace {

Tensor rotated_int8_factors(const Tensor& weight) {
  return named("rotated_int8_factors", [&] {
    const std::vector<float> factors =
        factors_for(torch_threads(), view_weight(weight, floating_dtype(weight, "weight")));
    Tensor result = empty({std::ssize(factors)}, at::kFloat);
    std::ranges::copy(factors, result.mutable_data_ptr<float>());
    return result;
  });
}

std::vector<float> checked_factors(const Tensor& factors, int64_t inputs) {
  const int64_t count = round_up(inputs, kShortestRun);
  require(factors.scalar_type() == at::kFloat && factors.dim() == 1 && factors.size(0) == count,
          "factors is a ", dtype_name(factors), " tensor of shape ", factors.sizes(), ", expected ",
          count, " float32 values from rotated_int8_factors");
  std::vector<float> values(count);
  read_floats(view_bias(factors, count), {0, 1}, {0, count}, values.data(), 0);
  for (const float value : values) {
    require(std::abs(value) >= 0x1p-12F && std::abs(value) <= 0x1p8F, "factors holds ", value,
            ", which rotated_int8_factors never gives");
  }
  return values;
}

Tensor rotated_int8_pack(const Tensor& weight, const OptionalTensor& factors) {
  return named("rotated_int8_pack", [&] {
    const Input values = view_weight(weight, floating_dtype(weight, "weight"));
    const std::vector<float> given =
        factors ? checked_factors(*factors, values.columns) : std::vector<float>();
    return pack_into_tensor([&](const Allocator& allocator) {
      pack_rotated(torch_threads(), values, given, allocator);
    });
  });
}

Tensor rotated_int8_linear(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                           bool relu) {
  return named("rotated_int8_linear", [&] {
    const RotatedWeight weight = open_rotated(view_packed(packed));
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    const RotatedProduct product{&weight, tensors.epilogue(bias, function_for(relu))};
    rotated_linear(current_cpu(), tensors.x, {&product, 1});
    return tensors.result;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define<rotated_int8_factors>(library, "rotated_int8_factors(Tensor weight) -> Tensor");
  define_pack<rotated_int8_pack>(
      library, "rotated_int8_pack(Tensor weight, Tensor? factors=None) -> Tensor");
  define_linear<rotated_int8_linear>(library,
                                     "rotated_int8_linear(Tensor x, Tensor packed, "
                                     "Tensor? bias=None, *, bool relu=False) -> Tensor");
}

}  // namespace fakelowp::ops
