// Strided views of the caller's tensors, and their conversion to and from float32.
#pragma once

#include <cstdint>
#include <span>

#include "base/index.h"

namespace fakelowp {

// Packed headers store these numbers.
enum class Dtype : uint8_t {
  kFloat32 = 0,
  kFloat16 = 1,
  kBFloat16 = 2,
  kFloat64 = 3,
  kUInt8 = 4,
  kInt8 = 5,
  kInt32 = 6,
  kE4M3 = 7,
  kE5M2 = 8,
};

struct DtypeFacts {
  const char* name;
  int64_t bytes;
  bool is_floating;  // and is a type that callers' tensors may have, which fp8 is not
};

constexpr DtypeFacts facts_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat32: return {"float32", 4, true};
    case Dtype::kFloat16: return {"float16", 2, true};
    case Dtype::kBFloat16: return {"bfloat16", 2, true};
    case Dtype::kFloat64: return {"float64", 8, true};
    case Dtype::kUInt8: return {"uint8", 1, false};
    case Dtype::kInt8: return {"int8", 1, false};
    case Dtype::kInt32: return {"int32", 4, false};
    case Dtype::kE4M3: return {"e4m3", 1, false};
    case Dtype::kE5M2: return {"e5m2", 1, false};
  }
  return {"an unknown type", 0, false};
}

constexpr int64_t size_of(Dtype dtype) { return facts_of(dtype).bytes; }
constexpr const char* name_of(Dtype dtype) { return facts_of(dtype).name; }
constexpr bool is_floating(Dtype dtype) { return facts_of(dtype).is_floating; }

// An empty tensor's data is null whatever its strides are, and C++ forbids moving a null pointer.
inline const void* advanced(const void* data, int64_t elements, Dtype dtype) {
  return data == nullptr ? nullptr : static_cast<const uint8_t*>(data) + elements * size_of(dtype);
}

// Strides count elements. A stride of 0 repeats a row or a column, as for a bias.
struct Input {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  // If not null, row i is the one that this names, as for the tokens that were sent to an expert.
  const int64_t* picked_rows = nullptr;

  bool present() const { return data != nullptr; }
  const void* address(int64_t row, int64_t column) const {
    if (picked_rows != nullptr) row = picked_rows[row];
    return advanced(data, row * row_stride + column * column_stride, dtype);
  }
  bool has_float_rows() const { return dtype == Dtype::kFloat32 && column_stride == 1; }
  // The rest take an Input whose rows are not picked.
  Input pick(std::span<const int64_t> numbers) const {
    return {data, dtype, std::ssize(numbers), columns, row_stride, column_stride, numbers.data()};
  }
  Input part(Range some_rows) const { return part(some_rows, {0, columns}); }
  Input part(Range some_rows, Range some_columns) const {
    return {address(some_rows.begin, some_columns.begin),
            dtype,
            some_rows.size(),
            some_columns.size(),
            row_stride,
            column_stride};
  }
  Input transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

// Rows lie `columns` apart. A product may fill only the first of those.
struct Output {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t columns = 0;

  void* address(int64_t row, int64_t column) const {
    return const_cast<void*>(advanced(data, row * columns + column, dtype));
  }
  Output from_row(int64_t row) const { return {address(row, 0), dtype, columns}; }
};

inline Input float_rows(const float* data, int64_t rows, int64_t columns) {
  return {data, Dtype::kFloat32, rows, columns, columns, 1};
}

// Converts part of `source` to float32 rows that lie `stride` apart.
void read_floats(const Input& source, Range rows, Range columns, float* target, int64_t stride);

// The reverse, for a floating-point `target`.
void write_floats(const float* source, int64_t stride, Range rows, Range columns,
                  const Output& target);

}  // namespace fakelowp
