// Shares an output among threads.
//
// The output is cut into a grid, with one task for each thread. A task prepares its rows of x and
// fetches its columns' weights, so a cut between rows repeats the fetching, and a cut between
// columns repeats the preparing. With four threads:
//
//     many rows         one row          in between
//     +-------+     +---+---+---+---+    +---+---+
//     +-------+     +---+---+---+---+    |   |   |
//     +-------+                          +---+---+
//     +-------+                          |   |   |
//     +-------+                          +---+---+
//
// The driver states what each of these costs, and the grid whose slowest task ends first wins. A
// sum over k is never cut, so the grid cannot change a bit.
#pragma once

#include <cstdint>
#include <functional>

#include "base/index.h"
#include "runtime/threads.h"

namespace fakelowp {

// An output of `rows` by `columns`, with rough costs in cycles.
struct Work {
  int64_t rows;
  int64_t columns;
  int64_t row_multiple;
  int64_t column_multiple;
  double element_cost;
  double row_cost;     // preparing a row of x, which each task that has the row repeats
  double column_cost;  // fetching a column's weights, likewise
};

// Runs `task` on each part of the output, under IEEE arithmetic.
void run_tasks(const Threads& threads, const Work& work,
               const std::function<void(Range rows, Range columns)>& task);

// The same for `count` independent items, which are cut only at multiples of `multiple`.
void run_ranges(const Threads& threads, int64_t count, int64_t multiple, double cycles_each,
                const std::function<void(Range)>& task);

// Runs job(0) to job(count - 1) under IEEE arithmetic. Each thread takes the next one when it is
// free, which suits jobs of uneven size. Put the largest first.
void run_jobs(const Threads& threads, int64_t count, double cycles_each,
              const std::function<void(int64_t)>& job);

// Runs `product(index, threads)` for each matrix of a batch: side by side if there are enough of
// them, and otherwise one after another, each on all threads.
void run_batch(const Threads& threads, int64_t count, double cycles_each,
               const std::function<void(int64_t, const Threads&)>& product);

}  // namespace fakelowp
