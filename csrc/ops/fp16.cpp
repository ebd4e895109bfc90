#include "drivers/fp16.h"

#include "ops/matmul_gradient.h"
#include "ops/matmul_shapes.h"
#include "ops/options.h"
#include "ops/registration.h"
#include "ops/scheme_options.h"
#include "ops/straight_through.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

Tensor fp16_pack(const Tensor& weight, bool clamp) {
  return named("fp16_pack", [&] {
    const Input source = view_weight(weight, floating_dtype(weight, "weight"));
    return pack_into_tensor(
        [&](const Allocator& allocator) { pack_fp16(torch_threads(), source, clamp, allocator); });
  });
}

Tensor fp16_linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                      std::string_view accumulate, int64_t chunk, bool bias_first, bool relu) {
  return named("fp16_linear", [&] {
    const PanelWeight weight = open_panels(view_packed(packed), PackedKind::kFp16);
    Fp16Options options = parse_fp16(accumulate, chunk);
    options.bias_first = bias_first;
    options.clamp = weight.fields.clamp != 0;
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    fp16_linear(current_cpu(), weight, tensors.x, options,
                tensors.epilogue(bias, function_for(relu)));
    return tensors.result;
  });
}

int64_t checked_axis(const char* name, int64_t axis, const Tensor& tensor) {
  require(axis >= -tensor.dim() && axis < tensor.dim(), name, " is ", axis,
          ", which is no axis of shape ", tensor.sizes());
  return axis < 0 ? axis + tensor.dim() : axis;
}

Tensor fp16_fc(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t axis,
               int64_t axis_w, std::string_view accumulate, int64_t chunk, bool bias_first,
               bool clamp) {
  return named("fp16_fc", [&] {
    Fp16Options options = parse_fp16(accumulate, chunk);
    options.bias_first = bias_first;
    options.clamp = clamp;
    axis = checked_axis("axis", axis, x);
    const Tensor x_rows = flatten_at(x, axis);
    const Tensor weight_rows = flatten_at(weight, checked_axis("axis_w", axis_w, weight));
    const Input input = view_matrix(x_rows, floating_dtype(x, "x"));
    const Input source = view_matrix(weight_rows, floating_dtype(weight, "weight"));
    require(input.columns == source.columns, "x of shape ", x.sizes(),
            " flattens to K = ", input.columns, ", but weight of shape ", weight.sizes(),
            " to K = ", source.columns);
    check_limits(source.columns, source.rows);
    Tensor y = empty_result(x, axis, source.rows);
    fp16_linear(current_cpu(), source, input, options,
                {.bias = view_bias(bias, source.rows), .y = view_output(y, source.rows)});
    return y;
  });
}

Tensor fp16_matmul(const Tensor& a, const Tensor& b, std::string_view accumulate, int64_t chunk,
                   bool clamp) {
  return named("fp16_matmul", [&] {
    Fp16Options options = parse_fp16(accumulate, chunk);
    options.clamp = options.clamp_result = clamp;
    return batched_matmul(a, b, std::nullopt, [&](const Cpu& cpu, const Product& product) {
      fp16_linear(cpu, product.b, product.a, options, {.y = product.y});
    });
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define_pack<fp16_pack>(library, "fp16_pack(Tensor weight, *, bool clamp=True) -> Tensor");
  define_linear<fp16_linear_op>(
      library,
      "fp16_linear(Tensor x, Tensor packed, Tensor? bias=None, *, str accumulate='fp16', "
      "int chunk=128, bool bias_first=False, bool relu=False) -> Tensor");
  define<fp16_fc>(
      library,
      "fp16_fc(Tensor x, Tensor weight, Tensor? bias=None, *, int axis=1, int axis_w=1, "
      "str accumulate='fp16', int chunk=128, bool bias_first=False, bool clamp=True) -> Tensor");
  define_matmul<fp16_matmul>(
      library,
      "fp16_matmul(Tensor a, Tensor b, *, str accumulate='fp16', int chunk=0, "
      "bool clamp=True) -> Tensor");
}

}  // namespace fakelowp::ops
