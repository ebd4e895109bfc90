#include "ops/registration.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

namespace fakelowp::ops {
namespace {

void refuse_device(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = torch::jit::peek(*stack, i, arguments.size());
    if (!value.isTensor()) continue;
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK(!tensor.is_nested(), op.schema().name(), ": ", arguments[i].name(),
                " is a nested tensor, expected a padded one");
    TORCH_CHECK(tensor.is_cpu(), op.schema().name(), ": ", arguments[i].name(), " is on ",
                tensor.device(), ", but these are CPU layers; move it with .cpu()");
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_quantized(), op.schema().name(), ": ",
                arguments[i].name(),
                " is sparse, quantized or opaque, expected a plain dense tensor");
  }
  TORCH_CHECK(false, op.schema().name(), ": expected plain CPU tensors");
}

}  // namespace

void implement_for(torch::Library& library, const char* schema, c10::DispatchKey key,
                   torch::CppFunction kernel) {
  const std::string name(schema, std::string_view(schema).find('('));
  library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
}

void declare(torch::Library& library, const char* schema, torch::CppFunction kernel) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  implement_for(library, schema, c10::DispatchKey::CPU, std::move(kernel));
  for (const auto key :
       {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::NestedTensorCPU}) {
    implement_for(library, schema, key, torch::CppFunction::makeFromBoxedFunction<refuse_device>());
  }
}

void refuse_backward(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::autograd::autogradNotImplementedFallback());
}

const c10::IValue& BoxedCall::argument(size_t index) const {
  return torch::jit::peek(*stack, index, op->schema().arguments().size());
}

bool wants_gradient(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const at::Tensor& tensor = value.toTensor();
  return (tensor.requires_grad() && at::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        c10::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace fakelowp::ops
