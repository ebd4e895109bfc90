// From ATen's tensors to the core's views, with the checks that every operator makes.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>

#include "base/matrix.h"
#include "drivers/epilogue.h"
#include "format/header.h"

namespace fakelowp::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = at::IntArrayRef;

// The one stride that walks all of these dimensions, if there is one.
std::optional<int64_t> common_stride(const Tensor& x, Range dims);
std::string dtype_name(const Tensor& tensor);
Dtype floating_dtype(const Tensor& tensor, const char* name);
Tensor empty(at::IntArrayRef shape, at::ScalarType dtype);
// A contiguous form of int64 or int32 indices.
Tensor as_int64(const Tensor& indices, const char* name);
// Likewise, once each is known to be one of a table's `rows`. Otherwise it raises an IndexError.
Tensor checked_rows(const char* op, const Tensor& indices, int64_t rows);
// Of each sequence in a padded batch.
std::span<const int64_t> view_lengths(const OptionalTensor& lengths, int64_t sequences,
                                      int64_t positions);
// Of a new result that has the sequences first, and then their positions.
void clear_padding(const Tensor& y, std::span<const int64_t> lengths);
// A contiguous form of a floating-point tensor.
Tensor as_float32(const Tensor& tensor, const char* name);
Packed view_packed(const Tensor& packed);
// Of a two-dimensional tensor.
Input view_matrix(const Tensor& tensor, Dtype dtype);
// Of the last dimension. If the others have no common stride, it is a view of `copy`.
Input view_rows(const Tensor& x, Dtype dtype, Tensor& copy);
Input view_weight(const Tensor& weight, Dtype dtype);
Input view_bias(const OptionalTensor& bias, int64_t outputs, const char* name = "bias");
Output view_output(const Tensor& y, int64_t columns);

// Calls `pack(allocator)` and returns the tensor that it filled.
Tensor pack_into_tensor(const std::function<void(const Allocator&)>& pack);

// The x of a linear operator as rows, and a new y with the same leading dimensions.
class LinearTensors {
 public:
  static LinearTensors floating(const Tensor& x, int64_t inputs, int64_t outputs);
  static LinearTensors quantized(const Tensor& x, int64_t inputs, int64_t outputs,
                                 at::ScalarType y_dtype);

  Epilogue epilogue(const OptionalTensor& bias, Function function) const {
    return {.bias = view_bias(bias, y.columns), .function = function, .y = y};
  }

  Input x;
  Output y;
  Tensor result;

 private:
  LinearTensors(const Tensor& input, Dtype dtype, int64_t inputs, int64_t outputs,
                at::ScalarType y_dtype);

  Tensor copy_;  // of an x whose leading dimensions have no common stride
};

}  // namespace fakelowp::ops
