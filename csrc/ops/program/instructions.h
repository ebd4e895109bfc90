// What a program does between its operators: it reads sizes, computes with them, builds lists of
// arguments, and checks what the trace assumed.
#pragma once

#include <ATen/core/ivalue.h>

#include <string_view>

namespace fakelowp::ops::program {

using Operands = c10::ArrayRef<c10::IValue>;

struct Builtin {
  static constexpr size_t kAnyNumber = SIZE_MAX;

  size_t arity;
  // It throws if an operand is of the wrong type, if a number overflows, or if a guard fails.
  c10::IValue (*run)(Operands);
};

Builtin find_builtin(std::string_view name);

}  // namespace fakelowp::ops::program
