#pragma once

#include <cstdint>

namespace fakelowp {

// Rows of numbers. Sums and staged results lie in scratch memory, and kernels may touch those up to
// the end of a row's last panel. Any other sheet may be a user's tensor, which ends at `columns`.
template <typename T>
struct Sheet {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  T* row(int64_t index) const { return data + index * stride; }
};

}  // namespace fakelowp
