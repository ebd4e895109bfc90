// From ATen's arguments to the core's, with the checks that every operator makes.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <new>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "base/matrix.h"
#include "drivers/runtime.h"
#include "format/header.h"

namespace fakelowp::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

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

Runtime runtime();

// The position of `value` among `choices`.
size_t choose(const char* name, std::string_view value,
              std::initializer_list<std::string_view> choices);

// Rounds to nearest and keeps subnormals, whatever the caller has set.
float to_float32(double value);

std::string dtype_name(const Tensor& tensor);
Dtype floating_dtype(const Tensor& tensor, const char* name);
Tensor empty(at::IntArrayRef shape, at::ScalarType dtype);
Packed view_packed(const Tensor& packed);
// Of a two-dimensional tensor.
Input view_matrix(const Tensor& tensor, Dtype dtype);
Input view_weight(const Tensor& weight, Dtype dtype);
Input view_bias(const OptionalTensor& bias, int64_t outputs);
Output view_output(const Tensor& y, int64_t columns);

// Calls `pack(allocator)` and returns the tensor that it filled.
Tensor pack_into_tensor(const std::function<void(const Allocator&)>& pack);

// The x of a linear operator as rows, and a new y with the same leading dimensions.
class LinearTensors {
 public:
  static LinearTensors floating(const Tensor& x, int64_t inputs, int64_t outputs);
  static LinearTensors quantized(const Tensor& x, int64_t inputs, int64_t outputs,
                                 at::ScalarType y_dtype);

  Input x;
  Output y;
  Tensor result;

 private:
  LinearTensors(const Tensor& input, Dtype dtype, int64_t inputs, int64_t outputs,
                at::ScalarType y_dtype);

  Tensor copy_;  // of an x whose leading dimensions have no common stride
};

}  // namespace fakelowp::ops
