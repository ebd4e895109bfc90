// Reads a weight of any type and strides, a row at a time.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/matrix.h"
#include "runtime/partition.h"

namespace fakelowp {

// Reading several rows at once keeps a transposed weight from missing the cache on every element.
constexpr int64_t kRowsReadTogether = 16;

// Calls `visit(output, row)` with each row as float32, on any thread.
template <typename Visit>
void for_each_row(const Threads& threads, const Input& weight, const Visit& visit) {
  const int64_t columns = weight.columns;
  run_ranges(threads, weight.rows, kRowsReadTogether, static_cast<double>(2 * columns),
             [&](Range part) {
               std::vector<float> floats(std::min(part.size(), kRowsReadTogether) * columns);
               for (const Range rows : Pieces{part, kRowsReadTogether}) {
                 read_floats(weight, rows, {0, columns}, floats.data(), columns);
                 for (int64_t row = 0; row < rows.size(); ++row) {
                   visit(rows.begin + row, std::span(floats).subspan(row * columns, columns));
                 }
               }
             });
}

}  // namespace fakelowp
