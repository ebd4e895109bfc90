#include "drivers/tensor_core.h"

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

InputFormat parse_inputs(std::string_view name) {
  using enum InputFormat;
  return choose<InputFormat>(
      "inputs", name,
      {{"fp16", kFp16}, {"bf16", kBf16}, {"tf32", kTf32}, {"e4m3", kE4M3}, {"e5m2", kE5M2}});
}

Tensor tensor_core_pack(const Tensor& weight, std::string_view inputs) {
  return named("tensor_core_pack", [&] {
    const Input source = view_weight(weight, floating_dtype(weight, "weight"));
    const InputFormat format = parse_inputs(inputs);
    return pack_into_tensor([&](const Allocator& allocator) {
      pack_tensor_core(torch_threads(), source, format, allocator);
    });
  });
}

Tensor tensor_core_linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                             std::string_view gpu, std::string_view accumulate, int64_t promote,
                             bool relu) {
  return named("tensor_core_linear", [&] {
    const PanelWeight weight = open_panels(view_packed(packed), PackedKind::kTensorCore);
    const TensorCore core = parse_core(gpu, weight.fields.inputs, accumulate, promote);
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    tensor_core_linear(current_cpu(), core, weight,
                       {.x = tensors.x, .epilogue = tensors.epilogue(bias, function_for(relu))});
    return tensors.result;
  });
}

Tensor tensor_core_matmul(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                          std::string_view gpu, std::string_view inputs,
                          std::string_view accumulate, int64_t promote) {
  return named("tensor_core_matmul", [&] {
    const TensorCore core = parse_core(gpu, parse_inputs(inputs), accumulate, promote);
    return batched_matmul(a, b, c, [&](const Cpu& cpu, const Product& product) {
      tensor_core_linear(cpu, core, product.b,
                         {.x = product.a, .c = product.c, .epilogue = {.y = product.y}});
    });
  });
}

// Why the operators would refuse these options, so that a config can check itself against the same
// table of GPUs.
std::optional<std::string> tensor_core_objection(std::string_view gpu, std::string_view inputs,
                                                 std::string_view accumulate, int64_t promote) {
  try {
    parse_core(gpu, parse_inputs(inputs), accumulate, promote);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  library.def("_tensor_core_objection(str gpu, str inputs, str accumulate, int promote) -> str?",
              tensor_core_objection);
  define_pack<tensor_core_pack>(library,
                                "tensor_core_pack(Tensor weight, *, str inputs='fp16') -> Tensor");
  define_linear<tensor_core_linear_op>(
      library,
      "tensor_core_linear(Tensor x, Tensor packed, Tensor? bias=None, *, str gpu='H100', "
      "str accumulate='fp32', int promote=0, bool relu=False) -> Tensor");
  define_matmul<tensor_core_matmul>(
      library,
      "tensor_core_matmul(Tensor a, Tensor b, Tensor? c=None, *, str gpu='H100', "
      "str inputs='fp16', str accumulate='fp32', int promote=0) -> Tensor");
}

}  // namespace fakelowp::ops
