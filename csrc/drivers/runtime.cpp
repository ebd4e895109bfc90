#include "drivers/runtime.h"

#include <memory>
#include <new>
#include <vector>

#include "base/float_environment.h"

namespace fakelowp {
namespace {

constexpr std::align_val_t kAlignment{64};

// The share of Runtime::fork_cycles that each further thread adds.
constexpr double kForkSharePerThread = 0.04;

struct Buffer {
  struct Release {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<void, Release> memory;
  size_t bytes = 0;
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

}  // namespace

struct Scratch::Pool {
  std::vector<Buffer> buffers;
  size_t used = 0;
};

Scratch::Scratch()
    : pool_([]() -> Pool& {
        thread_local Pool pool;
        return pool;
      }()),
      first_(pool_.used) {}

Scratch::~Scratch() { pool_.used = first_; }

void* Scratch::take_bytes(size_t bytes) {
  if (pool_.used == pool_.buffers.size()) pool_.buffers.emplace_back();
  Buffer& buffer = pool_.buffers[pool_.used++];
#ifdef FAKELOWP_SANITIZING
  const bool reusable = buffer.bytes == bytes;  // so that a sanitizer sees each buffer's true end
#else
  const bool reusable = buffer.bytes >= bytes;
#endif
  if (!reusable || !buffer.memory) {
    buffer = {};
    buffer.memory.reset(::operator new(bytes, kAlignment));
    buffer.bytes = bytes;
  }
  return buffer.memory.get();
}

Grid choose_grid(const Runtime& runtime, const Work& work) {
  const int64_t threads = runtime.threads;
  Grid best{1, 1};
  if (threads == 1) return best;
  double best_cycles = cycles_for(work, best, 0);
  const int64_t most_row_parts = std::min(threads, ceil_div(work.rows, work.row_multiple));
  const int64_t most_column_parts = ceil_div(work.columns, work.column_multiple);
  for (int64_t row_parts = 1; row_parts <= most_row_parts; ++row_parts) {
    // Halving finds the point past which more threads cost more than they save.
    for (int64_t parts = std::min(threads / row_parts, most_column_parts); parts >= 1; parts /= 2) {
      const double cycles = cycles_for(work, {row_parts, parts}, runtime.fork_cycles);
      if (cycles < best_cycles) {
        best = {row_parts, parts};
        best_cycles = cycles;
      }
    }
  }
  return best;
}

void run_tasks(const Runtime& runtime, const Work& work, const Task& task) {
  if (work.rows == 0 || work.columns == 0) return;
  const Grid grid = choose_grid(runtime, work);
  const auto run = [&](int64_t index) {
    const IeeeArithmetic ieee;
    task(part_of(work.rows, work.row_multiple, index / grid.column_parts, grid.row_parts),
         part_of(work.columns, work.column_multiple, index % grid.column_parts, grid.column_parts));
  };
  const int64_t tasks = grid.row_parts * grid.column_parts;
  if (tasks == 1) return run(0);
  runtime.parallel_for(tasks, std::cref(run));
}

void run_batch(const Runtime& runtime, int64_t count, double cycles_each,
               const std::function<void(int64_t, const Runtime&)>& product) {
  if (count < 2 * runtime.threads) {
    for (int64_t index = 0; index < count; ++index) product(index, runtime);
    return;
  }
  run_tasks(runtime, {count, 1, 1, 1, cycles_each, 0, 0}, [&](Range batch, Range /*columns*/) {
    for (int64_t index = batch.begin; index < batch.end; ++index) product(index, runtime.serial());
  });
}

}  // namespace fakelowp
