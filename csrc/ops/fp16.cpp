#include "linear/fp16.h"

#include "ops/glue.h"

namespace fakelowp::ops {
namespace {

Fp16Options parse_options(std::string_view accumulate, int64_t chunk) {
  require(chunk >= 0, "chunk is ", chunk, ", expected a run length, or 0 for a single run");
  return {.half_sums = choose("accumulate", accumulate, {"fp16", "fp32"}) == 0, .chunk = chunk};
}

Tensor fp16_pack(const Tensor& weight, bool clamp) {
  return named("fp16_pack", [&] {
    const Input source = view_weight(weight, floating_dtype(weight, "weight"));
    return pack_into_tensor([&](const Allocator& allocator) { pack_fp16(source, clamp, allocator); });
  });
}

Tensor fp16_linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                      std::string_view accumulate, int64_t chunk, bool bias_first, bool relu) {
  return named("fp16_linear", [&] {
    const PanelWeight weight = open_panels(view_packed(packed), Kind::kFp16);
    Fp16Options options = parse_options(accumulate, chunk);
    options.bias_first = bias_first;
    options.relu = relu;
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    fp16_linear(runtime(), weight, tensors.x, view_bias(bias, weight.outputs), options, tensors.y);
    return tensors.result;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define<fp16_pack>(library, "fp16_pack(Tensor weight, *, bool clamp=True) -> Tensor");
  define<fp16_linear_op>(library,
         "fp16_linear(Tensor x, Tensor packed, Tensor? bias=None, *, str accumulate='fp16', "
         "int chunk=128, bool bias_first=False, bool relu=False) -> Tensor");
}

}  // namespace fakelowp::ops
