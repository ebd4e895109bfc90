// Autograd and autocast for the *_linear operators. They are in C++ so that they cost little, and
// so that a process without Python has them.
#pragma once

#include "ops/registration.h"

namespace fakelowp::ops {

void add_autograd_and_autocast(torch::Library& library, const char* schema);
void add_autocast(torch::Library& library, const char* schema);
void notice_trainable_weights(torch::Library& library, const char* schema);

// Like `define`, for a schema of the form (x, packed, bias, ...).
template <auto kKernel>
void define_linear(torch::Library& library, const char* schema) {
  declare(library, schema, cpp_function<kKernel>());
  add_autograd_and_autocast(library, schema);
}

// Like `define`, for a schema of the form (weight, ...).
template <auto kKernel>
void define_pack(torch::Library& library, const char* schema) {
  declare(library, schema, cpp_function<kKernel>());
  notice_trainable_weights(library, schema);
}

}  // namespace fakelowp::ops
