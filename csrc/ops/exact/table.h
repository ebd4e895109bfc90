// The table from torch's operators to their exact forms. Each of the other files fills in a part.
//
// A form is written with our operators, and with torch's, which are exact too because the mode
// stays on. It has to work on the fake tensors of torch.compile, so it reads sizes as symbols, and
// no values. It returns kDeclined for a call that it does not serve. torch's operator then runs,
// and either names the mistake in the call or is listed as inexact.
//
// A composite, such as einsum or cosine_similarity, needs no entry. It is as exact as its parts.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <set>
#include <span>
#include <string>

#include "ops/registration.h"
#include "ops/tensor_views.h"

namespace fakelowp::ops::exact {

using at::Scalar;
using c10::SymInt;
using OptionalType = std::optional<at::ScalarType>;

// A mean of at most this many values is summed as a norm's is, in float32.
constexpr int64_t kLongestFloatMean = 16384;

inline const Tensor kDeclined;

// The calls that reach a form.
enum class Takes : uint8_t {
  kFloats,   // the first tensor is float32, float16 or bfloat16, and no other is wider
  kFloat32,  // the same, but the form gets float32, and its result is rounded once
  kNumbers,  // as kFloat32, and integers too
  kAnyType,  // all of them
};

// With kOfParts, autograd follows the form. Otherwise torch's operator runs too, for its graph.
enum class Gradient : uint8_t { kTorchs, kOfParts };

struct Form {
  c10::KernelFunction kernel;
  size_t arity;  // it may leave out the operator's last arguments
  Takes takes;
  Gradient gradient;
};

using Condition = bool (*)(const BoxedCall&);

struct Table {
  // `name` includes the overload. The operator's in-place and `out` variants get the form too.
  template <typename Lambda>
  void add(const std::string& name, Takes takes, Lambda form,
           Gradient gradient = Gradient::kTorchs) {
    forms.emplace(name, Form{c10::KernelFunction::makeFromUnboxedLambda(std::move(form)),
                             c10::guts::infer_function_traits_t<Lambda>::number_of_parameters,
                             takes, gradient});
  }

  // Lists operators that are exact as torch has them, with all their overloads and variants:
  // always, or in the calls that meet a condition. Spaces separate the names.
  void keep(const char* names, Condition condition = nullptr);

  std::map<std::string, Form> forms;
  std::map<std::string, Condition> kept;
};

void add_kept(Table& table);
void add_functions(Table& table);
void add_complex(Table& table);
void add_reductions(Table& table);
void add_norms(Table& table);
void add_products(Table& table);
void add_images(Table& table);
void add_fast_paths(Table& table);

// One of our operators. It is called through the dispatcher, where a tracer can see it.
class Ours {
 public:
  explicit Ours(const char* name)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(
            ("fakelowp::" + std::string(name)).c_str(), "")) {}

  template <typename... Arguments>
  Tensor operator()(const Arguments&... arguments) const {
    c10::Stack stack{c10::IValue(arguments)...};
    // The schema's own check would add these too, but it fixes an optional tensor's symbolic sizes.
    for (const c10::Argument& rest : std::span(op_.schema().arguments()).subspan(stack.size())) {
      stack.push_back(rest.default_value().value_or(c10::IValue()));
    }
    op_.callBoxed(stack);
    return std::move(stack.back()).toTensor();
  }

 private:
  c10::OperatorHandle op_;
};

constexpr bool is_served(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

// Without a guard on a size that depends on data.
inline bool is_empty(const Tensor& x) { return TORCH_GUARD_OR_FALSE(x.sym_numel().sym_eq(0)); }

}  // namespace fakelowp::ops::exact
