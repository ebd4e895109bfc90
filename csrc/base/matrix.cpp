#include "base/matrix.h"

#include <cstring>

#include "base/error.h"
#include "base/narrow_float.h"
#include "base/unaligned.h"

namespace fakelowp {
namespace {

template <typename To, typename From>
To convert(From value) {
  return static_cast<To>(value);
}

template <typename T, float (*kWiden)(T) = convert<float, T>>
void read_as(const Input& source, Range rows, Range columns, float* target, int64_t stride) {
  const auto* first = static_cast<const T*>(source.address(rows.begin, columns.begin));
  const int64_t down = source.row_stride;
  const int64_t across = source.column_stride;
  if (across == 1) {
    for (int64_t row = 0; row < rows.size(); ++row) {
      for (int64_t column = 0; column < columns.size(); ++column) {
        target[row * stride + column] = kWiden(read<T>(first + row * down + column));
      }
    }
    return;
  }
  // A few columns at a time: the rows of a transposed matrix share their cache lines.
  for (const Range strip : Pieces{{0, columns.size()}, 8}) {
    for (int64_t row = 0; row < rows.size(); ++row) {
      for (int64_t column = strip.begin; column < strip.end; ++column) {
        target[row * stride + column] = kWiden(read<T>(first + row * down + column * across));
      }
    }
  }
}

template <typename T, T (*kNarrow)(float) = convert<T, float>>
void write_as(const float* source, int64_t stride, Range rows, Range columns,
              const Output& target) {
  for (int64_t row = 0; row < rows.size(); ++row) {
    auto* line = static_cast<T*>(target.address(rows.begin + row, columns.begin));
    for (int64_t column = 0; column < columns.size(); ++column) {
      write(line + column, kNarrow(source[row * stride + column]));
    }
  }
}

}  // namespace

void read_floats(const Input& source, Range rows, Range columns, float* target, int64_t stride) {
  if (rows.size() == 0 || columns.size() == 0) return;
  if (source.picked_rows != nullptr && rows.size() > 1) {
    for (int64_t row = rows.begin; row < rows.end; ++row, target += stride) {
      read_floats(source, {row, row + 1}, columns, target, 0);
    }
    return;
  }
  switch (source.dtype) {
    case Dtype::kFloat32: return read_as<float>(source, rows, columns, target, stride);
    case Dtype::kFloat16:
      return read_as<uint16_t, half_to_float>(source, rows, columns, target, stride);
    case Dtype::kBFloat16:
      return read_as<uint16_t, bfloat_to_float>(source, rows, columns, target, stride);
    case Dtype::kFloat64: return read_as<double>(source, rows, columns, target, stride);
    case Dtype::kUInt8: return read_as<uint8_t>(source, rows, columns, target, stride);
    case Dtype::kInt8: return read_as<int8_t>(source, rows, columns, target, stride);
    case Dtype::kInt32: return read_as<int32_t>(source, rows, columns, target, stride);
    case Dtype::kE4M3:
      return read_as<uint8_t, e4m3_to_float>(source, rows, columns, target, stride);
    case Dtype::kE5M2:
      return read_as<uint8_t, e5m2_to_float>(source, rows, columns, target, stride);
  }
}

void write_floats(const float* source, int64_t stride, Range rows, Range columns,
                  const Output& target) {
  switch (target.dtype) {
    case Dtype::kFloat32:
      // The library's copy uses the widest stores, and need not read the lines that it fills.
      for (int64_t row = 0; row < rows.size() && columns.size() > 0; ++row) {
        std::memmove(target.address(rows.begin + row, columns.begin), source + row * stride,
                     columns.size() * sizeof(float));
      }
      return;
    case Dtype::kFloat16:
      return write_as<uint16_t, float_to_half>(source, stride, rows, columns, target);
    case Dtype::kBFloat16:
      return write_as<uint16_t, float_to_bfloat>(source, stride, rows, columns, target);
    case Dtype::kFloat64: return write_as<double>(source, stride, rows, columns, target);
    case Dtype::kE4M3:
      return write_as<uint8_t, float_to_e4m3>(source, stride, rows, columns, target);
    case Dtype::kE5M2:
      return write_as<uint8_t, float_to_e5m2>(source, stride, rows, columns, target);
    default: fail("cannot write floating-point results as ", name_of(target.dtype));
  }
}

}  // namespace fakelowp
