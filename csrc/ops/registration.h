// Declares operators to the dispatcher.
#pragma once

#include <torch/library.h>

#include <new>

#include "base/error.h"

namespace fakelowp::ops {

template <auto kKernel>
torch::CppFunction cpp_function() {
  return torch::CppFunction(
      c10::CompileTimeFunctionPointer<std::remove_pointer_t<decltype(kKernel)>, kKernel>());
}

void implement_for(torch::Library& library, const char* schema, c10::DispatchKey key,
                   torch::CppFunction kernel);

// Declares an operator and its CPU kernel. On any other device it raises.
void declare(torch::Library& library, const char* schema, torch::CppFunction kernel);

void refuse_backward(torch::Library& library, const char* schema);

// A call whose arguments are on the stack.
struct BoxedCall {
  const c10::OperatorHandle* op;
  c10::DispatchKeySet keys;
  c10::Stack* stack;

  const c10::IValue& argument(size_t index) const;
};

// For autograd kernels. A forward-mode tangent counts as wanting one.
bool wants_gradient(const c10::IValue& value);
void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

// An operator without a gradient.
template <auto kKernel>
void define(torch::Library& library, const char* schema) {
  declare(library, schema, cpp_function<kKernel>());
  refuse_backward(library, schema);
}

// Runs an operator's body, and puts the operator's name in front of its errors.
template <typename Body>
auto named(const char* name, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    TORCH_CHECK(false, "fakelowp::", name, ": ", error.what());
  } catch (const std::bad_alloc&) {
    TORCH_CHECK(false, "fakelowp::", name, ": out of memory");
  }
}

}  // namespace fakelowp::ops
