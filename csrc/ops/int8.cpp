#include "ops/integer_glue.h"

namespace fakelowp::ops {
namespace {

Activations parse_activations(std::string_view name) {
  return static_cast<Activations>(choose("activations", name, {"group", "row", "int16"}));
}

Tensor int8_pack(const Tensor& weight, const OptionalTensor& scale, const OptionalTensor& zero_point) {
  return named("int8_pack", [&] {
    const WeightArguments arguments(weight, scale, zero_point);
    return pack_into_tensor([&](const Allocator& allocator) { pack_int8(arguments.source(), {}, allocator); });
  });
}

Tensor int8_linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                      std::string_view activations, bool relu) {
  return named("int8_linear", [&] {
    const Int8Weight weight = open_int8(view_packed(packed));
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    int8_linear(runtime(), weight,
                {.x = tensors.x,
                 .activations = parse_activations(activations),
                 .bias = view_bias(bias, weight.outputs),
                 .relu = relu,
                 .y = tensors.y});
    return tensors.result;
  });
}

Tensor int8_matmul(const Tensor& x, const Tensor& packed, int64_t x_zero_point) {
  return named("int8_matmul", [&] {
    const Int8Weight weight = open_int8(view_packed(packed));
    const auto tensors = LinearTensors::quantized(x, weight.inputs, weight.outputs, at::kInt);
    int8_linear(runtime(), weight,
                {.x = tensors.x,
                 .activations = Activations::kQuantized,
                 .x_quantization = checked_quantization("x", 1, x_zero_point),
                 .y = tensors.y});
    return tensors.result;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define<int8_pack>(library, "int8_pack(Tensor weight, Tensor? scale=None, Tensor? zero_point=None) -> Tensor");
  define<int8_linear_op>(library,
         "int8_linear(Tensor x, Tensor packed, Tensor? bias=None, *, str activations='group', "
         "bool relu=False) -> Tensor");
  define<int8_matmul>(library, "int8_matmul(Tensor x, Tensor packed, *, int x_zero_point=0) -> Tensor");
}

}  // namespace fakelowp::ops
