#include "ops/integer_arguments.h"
#include "ops/options.h"
#include "ops/registration.h"
#include "ops/scheme_options.h"
#include "ops/straight_through.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

Tensor int8_pack(const Tensor& weight, const OptionalTensor& scale,
                 const OptionalTensor& zero_point, int64_t groups, at::OptionalIntArrayRef blocking,
                 std::optional<int64_t> outlier_bits) {
  return named("int8_pack", [&] {
    Int8PackOptions options{.groups = groups, .outlier_bits = outlier_bits};
    if (blocking) {
      require(blocking->size() == 3, "blocking is ", *blocking,
              ", expected [KCB, NCB, interleave]");
      options.blocking = {(*blocking)[0], (*blocking)[1], (*blocking)[2]};
    }
    const WeightArguments arguments(weight, scale, zero_point);
    return pack_into_tensor([&](const Allocator& allocator) {
      pack_int8(torch_threads(), arguments.source(), options, allocator);
    });
  });
}

Tensor int8_linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                      std::string_view activations, std::string_view accumulate, int64_t spill,
                      bool relu) {
  return named("int8_linear", [&] {
    const Int8Weight weight = open_int8(view_packed(packed));
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    IntegerCall call = parse_int8(activations, accumulate, spill);
    call.x = tensors.x;
    call.epilogue = tensors.epilogue(bias, function_for(relu));
    int8_linear(current_cpu(), weight, call);
    return tensors.result;
  });
}

Tensor int8_linear_quantized(const Tensor& x, double x_scale, int64_t x_zero_point,
                             const Tensor& packed, const OptionalTensor& bias,
                             std::optional<double> y_scale, int64_t y_zero_point,
                             std::string_view accumulate, int64_t spill, bool relu) {
  return named("int8_linear_quantized", [&] {
    require(y_scale || y_zero_point == 0, "y_zero_point is ", y_zero_point,
            ", but without y_scale the output is float");
    const Int8Weight weight = open_int8(view_packed(packed));
    const auto tensors = LinearTensors::quantized(x, weight.inputs, weight.outputs,
                                                  y_scale ? at::kByte : at::kFloat);
    Epilogue epilogue = tensors.epilogue(bias, function_for(relu));
    epilogue.y_quantization = checked_quantization("y", y_scale.value_or(1), y_zero_point);
    int8_linear(current_cpu(), weight,
                {.x = tensors.x,
                 .activations = Activations::kQuantized,
                 .x_quantization = checked_quantization("x", x_scale, x_zero_point),
                 .spill = parse_sums(accumulate, spill),
                 .epilogue = epilogue});
    return tensors.result;
  });
}

Tensor int8_matmul(const Tensor& x, const Tensor& packed, int64_t x_zero_point,
                   std::string_view accumulate, int64_t spill) {
  return named("int8_matmul", [&] {
    const Int8Weight weight = open_int8(view_packed(packed));
    const auto tensors = LinearTensors::quantized(x, weight.inputs, weight.outputs, at::kInt);
    int8_linear(current_cpu(), weight,
                {.x = tensors.x,
                 .activations = Activations::kQuantized,
                 .x_quantization = checked_quantization("x", 1, x_zero_point),
                 .spill = parse_sums(accumulate, spill),
                 .epilogue = {.y = tensors.y}});
    return tensors.result;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define_pack<int8_pack>(library,
                         "int8_pack(Tensor weight, Tensor? scale=None, Tensor? zero_point=None, *, "
                         "int groups=1, int[]? blocking=None, int? outlier_bits=None) -> Tensor");
  define_linear<int8_linear_op>(
      library,
      "int8_linear(Tensor x, Tensor packed, Tensor? bias=None, *, str activations='group', "
      "str accumulate='int32', int spill=256, bool relu=False) -> Tensor");
  define<int8_linear_quantized>(
      library,
      "int8_linear_quantized(Tensor x, float x_scale, int x_zero_point, Tensor packed, "
      "Tensor? bias=None, *, float? y_scale=None, int y_zero_point=0, str accumulate='int32', "
      "int spill=256, bool relu=False) -> Tensor");
  define<int8_matmul>(library,
                      "int8_matmul(Tensor x, Tensor packed, *, int x_zero_point=0, "
                      "str accumulate='int32', int spill=256) -> Tensor");
}

}  // namespace fakelowp::ops
