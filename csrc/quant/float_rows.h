// Reads a weight of any type and strides, a row at a time.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/matrix.h"
#include "base/wide_vectors.h"
#include "runtime/partition.h"

namespace fakelowp {

// Reading several rows at once keeps a transposed weight from missing the cache on every element.
constexpr int64_t kRowsReadTogether = 16;

// Calls `visit(output, row)` with each row as float32, on any thread.
template <typename Visit>
void for_each_row(const Threads& threads, const Input& weight, const Visit& visit) {
  const int64_t columns = weight.columns;
  run_ranges(
      threads, weight.rows, kRowsReadTogether, static_cast<double>(2 * columns), [&](Range part) {
        const bool is_direct = weight.has_float_rows() && columns > 0;
        std::vector<float> floats(is_direct ? 0
                                            : std::min(part.size(), kRowsReadTogether) * columns);
        for (const Range rows : Pieces{part, kRowsReadTogether}) {
          if (!is_direct) read_floats(weight, rows, {0, columns}, floats.data(), columns);
          for (int64_t row = rows.begin; row < rows.end; ++row) {
            const float* values = is_direct ? static_cast<const float*>(weight.address(row, 0))
                                            : floats.data() + (row - rows.begin) * columns;
            on_wide_vectors([&] { visit(row, std::span(values, columns)); });
          }
        }
      });
}

}  // namespace fakelowp
