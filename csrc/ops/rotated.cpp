#include "drivers/integer_call.h"
#include "ops/options.h"
#include "ops/registration.h"
#include "ops/straight_through.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

Tensor rotated_int8_pack(const Tensor& weight) {
  return named("rotated_int8_pack", [&] {
    const Input values = view_weight(weight, floating_dtype(weight, "weight"));
    return pack_into_tensor(
        [&](const Allocator& allocator) { pack_rotated(torch_threads(), values, allocator); });
  });
}

Tensor rotated_int8_linear(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                           bool relu) {
  return named("rotated_int8_linear", [&] {
    const RotatedWeight weight = open_rotated(view_packed(packed));
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    rotated_linear(current_cpu(), weight,
                   {.x = tensors.x,
                    .activations = Activations::kRow,
                    .epilogue = tensors.epilogue(bias, function_for(relu))});
    return tensors.result;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define_pack<rotated_int8_pack>(library, "rotated_int8_pack(Tensor weight) -> Tensor");
  define_linear<rotated_int8_linear>(library,
                                     "rotated_int8_linear(Tensor x, Tensor packed, "
                                     "Tensor? bias=None, *, bool relu=False) -> Tensor");
}

}  // namespace fakelowp::ops
