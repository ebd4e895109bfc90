// The gradient of an emulated product of two tensors, which is that of the exact product.
#pragma once

#include "ops/registration.h"

namespace fakelowp::ops {

void add_matmul_gradient(torch::Library& library, const char* schema);

// Like `define`, for a schema of the form (a, b, ...), in which an argument `c` is added.
template <auto kKernel>
void define_matmul(torch::Library& library, const char* schema) {
  declare(library, schema, cpp_function<kKernel>());
  add_matmul_gradient(library, schema);
}

}  // namespace fakelowp::ops
