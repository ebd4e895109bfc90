// What the operators' gradients share.
#pragma once

#include <ATen/FuncTorchTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/registration.h"
#include "ops/tensor_views.h"

namespace fakelowp::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A call that has been run below autograd, and whose result has no gradient yet.
struct FinishedCall {
  FinishedCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

  const c10::FunctionSchema& schema;
  std::vector<c10::IValue> arguments;
  Tensor result;

  Tensor tensor(size_t index) const { return arguments[index].toTensor(); }
  OptionalTensor optional_tensor(size_t index) const;
};

// `Gradient::forward` takes these arguments, notes what its `backward` needs, and returns the
// finished result. torch.func refuses C++ functions, since it cannot follow what they compute. This
// one computes nothing, so torch.func is kept from looking.
template <typename Gradient, typename... Arguments>
Tensor with_gradient(const Arguments&... arguments) {
  auto transforms = std::move(at::functorch::functorchTLSAccessor());
  const auto restore =
      c10::make_scope_exit([&] { at::functorch::functorchTLSAccessor() = std::move(transforms); });
  return Gradient::apply(arguments...);
}

// Gradients are computed in float32 at least.
Tensor widened(const Tensor& tensor);

// How many rows of a weight to unpack at once, so that a backward pass needs little memory.
int64_t slice_rows(int64_t columns);

// These rows of the weight, in the type of `like`.
Tensor unpacked_slice(Packed packed, Range rows, const Tensor& like);

// grad @ unpack(packed)[rows], for a widened matrix.
Tensor times_unpacked(const Tensor& grad, Packed packed, Range rows);

}  // namespace fakelowp::ops
