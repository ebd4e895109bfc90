#pragma once

#include <cstdint>

namespace fakelowp {

// Rows of numbers in scratch memory. Kernels may touch each row up to the end of its last panel.
template <typename T>
struct Sheet {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;

  T* row(int64_t index) const { return data + index * stride; }
};

}  // namespace fakelowp
