// Strided views of the caller's tensors, and their conversion to and from float32.
#pragma once

#include <cstdint>

#include "base/index.h"

namespace fakelowp {

// The values are stored in packed headers.
enum class Dtype : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kUInt8,
  kInt8,
  kInt32,
  kE4M3,
  kE5M2
};

constexpr int64_t size_of(Dtype dtype) {
  constexpr int64_t kSizes[] = {4, 2, 2, 8, 1, 1, 4, 1, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr const char* name_of(Dtype dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64", "uint8",
                                    "int8",    "int32",   "e4m3",     "e5m2"};
  return kNames[static_cast<int>(dtype)];
}

constexpr bool is_floating(Dtype dtype) { return dtype <= Dtype::kFloat64; }

// Strides count elements. A stride of 0 repeats a row or a column, as for a bias.
struct Input {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  bool present() const { return data != nullptr; }
  const void* address(int64_t row, int64_t column) const {
    return static_cast<const uint8_t*>(data) +
           (row * row_stride + column * column_stride) * size_of(dtype);
  }
  bool has_float_rows() const { return dtype == Dtype::kFloat32 && column_stride == 1; }
  Input transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

// Contiguous, row after row.
struct Output {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t columns = 0;

  void* address(int64_t row, int64_t column) const {
    return static_cast<uint8_t*>(data) + (row * columns + column) * size_of(dtype);
  }
};

// Converts part of `source` to float32 rows that lie `stride` apart.
void read_floats(const Input& source, Range rows, Range columns, float* target, int64_t stride);

// The reverse, for a floating-point `target`.
void write_floats(const float* source, int64_t stride, Range rows, Range columns,
                  const Output& target);

}  // namespace fakelowp
