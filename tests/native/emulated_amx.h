// Included ahead of the AMX set, to run it without a matrix unit, and to let the sanitizers see
// what it reads and writes.
#pragma once

#define FAKELOWP_EMULATE_AMX

#include <array>
#include <cstdint>
#include <cstring>

namespace emulated {

struct Matrix {
  int rows = 0;
  int row_bytes = 0;
  uint8_t bytes[16][64] = {};
};

inline thread_local std::array<Matrix, 8> matrices;

inline void tilezero(int index) { std::memset(matrices[index].bytes, 0, sizeof(Matrix::bytes)); }

inline void ldtilecfg(const uint16_t* row_bytes, const uint8_t* rows) {
  for (int index = 0; index < 8; ++index) matrices[index] = {rows[index], row_bytes[index]};
}

inline void sttilecfg(uint16_t* row_bytes, uint8_t* rows) {
  for (int index = 0; index < 8; ++index) {
    row_bytes[index] = matrices[index].row_bytes;
    rows[index] = matrices[index].rows;
  }
}

inline void tileloadd(int index, const void* first, int64_t stride) {
  Matrix& matrix = matrices[index];
  for (int row = 0; row < matrix.rows; ++row) {
    std::memcpy(matrix.bytes[row], static_cast<const char*>(first) + row * stride,
                matrix.row_bytes);
  }
}

inline void tilestored(int index, void* first, int64_t stride) {
  const Matrix& matrix = matrices[index];
  for (int row = 0; row < matrix.rows; ++row) {
    std::memcpy(static_cast<char*>(first) + row * stride, matrix.bytes[row], matrix.row_bytes);
  }
}

inline void tdpbusd(int sums, int x, int weights) {
  for (int m = 0; m < matrices[sums].rows; ++m) {
    uint32_t row[16];
    std::memcpy(row, matrices[sums].bytes[m], sizeof row);
    for (int k = 0; k < matrices[x].row_bytes; ++k) {
      for (int n = 0; n < 16; ++n) {
        const auto weight = static_cast<int8_t>(matrices[weights].bytes[k / 4][4 * n + k % 4]);
        row[n] += matrices[x].bytes[m][k] * weight;
      }
    }
    std::memcpy(matrices[sums].bytes[m], row, sizeof row);
  }
}

}  // namespace emulated
