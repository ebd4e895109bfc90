#pragma once

#include <cstdint>
#include <type_traits>

#include "base/index.h"

namespace fakelowp {

// Rows of numbers. Sums and staged results lie in scratch memory, and kernels may touch those up to
// the end of a row's last panel. Any other matrix may be a user's tensor, which ends at `columns`.
template <typename T>
struct MatrixView {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  T* row(int64_t index) const { return data + index * stride; }
  MatrixView part(Range some_columns) const {
    return {data + some_columns.begin, rows, some_columns.size(), stride};
  }
  MatrixView rows_in(Range some_rows) const {
    return {row(some_rows.begin), some_rows.size(), columns, stride};
  }
  operator MatrixView<const T>() const  // NOLINT(google-explicit-constructor)
    requires(!std::is_const_v<T>)
  {
    return {data, rows, columns, stride};
  }
};

}  // namespace fakelowp
