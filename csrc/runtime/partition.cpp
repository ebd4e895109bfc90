#include "runtime/partition.h"

#include <atomic>

#include "base/float_environment.h"

namespace fakelowp {
namespace {

// The share of Threads::fork_cycles that each further thread adds.
constexpr double kForkSharePerThread = 0.04;

struct Grid {
  int64_t row_parts;
  int64_t column_parts;
};

Range part_of(int64_t size, int64_t multiple, int64_t index, int64_t parts) {
  const int64_t units = ceil_div(size, multiple);
  return {units * index / parts * multiple, std::min(units * (index + 1) / parts * multiple, size)};
}

double largest_part(int64_t size, int64_t multiple, int64_t parts) {
  return static_cast<double>(std::min(size, ceil_div(ceil_div(size, multiple), parts) * multiple));
}

double cycles_for(const Work& work, Grid grid, double fork_cycles) {
  const double rows = largest_part(work.rows, work.row_multiple, grid.row_parts);
  const double columns = largest_part(work.columns, work.column_multiple, grid.column_parts);
  const auto tasks = static_cast<double>(grid.row_parts * grid.column_parts);
  return rows * columns * work.element_cost + rows * work.row_cost + columns * work.column_cost +
         (tasks > 1 ? fork_cycles * (1 + tasks * kForkSharePerThread) : 0);
}

Grid choose_grid(const Threads& threads, const Work& work) {
  Grid best{1, 1};
  if (threads.count == 1) return best;
  double best_cycles = cycles_for(work, best, 0);
  const int64_t most_row_parts = std::min(threads.count, ceil_div(work.rows, work.row_multiple));
  const int64_t most_column_parts = ceil_div(work.columns, work.column_multiple);
  for (int64_t row_parts = 1; row_parts <= most_row_parts; ++row_parts) {
    // Halving finds the point past which more threads cost more than they save.
    for (int64_t parts = std::min(threads.count / row_parts, most_column_parts); parts >= 1;
         parts /= 2) {
      const double cycles = cycles_for(work, {row_parts, parts}, threads.fork_cycles);
      if (cycles < best_cycles) {
        best = {row_parts, parts};
        best_cycles = cycles;
      }
    }
  }
  return best;
}

}  // namespace

void run_tasks(const Threads& threads, const Work& work,
               const std::function<void(Range rows, Range columns)>& task) {
  if (work.rows == 0 || work.columns == 0) return;
  const Grid grid = choose_grid(threads, work);
  const auto run = [&](int64_t index) {
    const IeeeArithmetic ieee;
    task(part_of(work.rows, work.row_multiple, index / grid.column_parts, grid.row_parts),
         part_of(work.columns, work.column_multiple, index % grid.column_parts, grid.column_parts));
  };
  const int64_t tasks = grid.row_parts * grid.column_parts;
  if (tasks == 1) return run(0);
  threads.parallel_for(tasks, std::cref(run));
}

void run_ranges(const Threads& threads, int64_t count, int64_t multiple, double cycles_each,
                const std::function<void(Range)>& task) {
  run_tasks(threads, {count, 1, multiple, 1, cycles_each, 0, 0},
            [&task](Range items, Range /*columns*/) { task(items); });
}

void run_jobs(const Threads& threads, int64_t count, double cycles_each,
              const std::function<void(int64_t)>& job) {
  std::atomic<int64_t> next = 0;
  run_ranges(threads, count, 1, cycles_each, [&](Range /*fair_share*/) {
    for (int64_t index = next++; index < count; index = next++) job(index);
  });
}

void run_batch(const Threads& threads, int64_t count, double cycles_each,
               const std::function<void(int64_t, const Threads&)>& product) {
  if (count < 2 * threads.count) {
    for (int64_t index = 0; index < count; ++index) product(index, threads);
    return;
  }
  run_ranges(threads, count, 1, cycles_each, [&](Range batch) {
    for (int64_t index = batch.begin; index < batch.end; ++index) product(index, Threads{});
  });
}

}  // namespace fakelowp
