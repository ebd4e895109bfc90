// Gradients for the operators that have no packed weight. Each has a plain form, which
// computes nearly the same with ATen, and gets that form's gradient.
#pragma once

#include "ops/registration.h"

namespace fakelowp::ops {

// Takes an operator's arguments, in the order of its schema.
using PlainForm = at::Tensor (*)(c10::ArrayRef<c10::IValue> arguments);

at::Tensor plain_norm(c10::ArrayRef<c10::IValue> arguments);
at::Tensor plain_function(c10::ArrayRef<c10::IValue> arguments);
at::Tensor plain_attention(c10::ArrayRef<c10::IValue> arguments);
at::Tensor plain_integer_attention(c10::ArrayRef<c10::IValue> arguments);
Tensor plain_attention_weights(c10::ArrayRef<c10::IValue> arguments);

// A tensor with the values of one, and the place in autograd's graph of the other.
at::Tensor with_values(const at::Tensor& differentiable, const at::Tensor& values);

void run_with_gradient_of(PlainForm plain, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack* stack);

template <PlainForm kPlain>
void autograd_like(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  run_with_gradient_of(kPlain, op, keys, stack);
}

// Like `define`, with the gradient of `kPlain`.
template <auto kKernel, PlainForm kPlain>
void define_like(torch::Library& library, const char* schema) {
  declare(library, schema, cpp_function<kKernel>());
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<autograd_like<kPlain>>());
}

}  // namespace fakelowp::ops
