// What a driver is handed (kernels, threads, scratch memory), and how it shares out its work.
#pragma once

#include <cstdint>
#include <functional>

#include "base/index.h"
#include "kernels/kernel_set.h"

namespace fakelowp {

struct Runtime {
  const KernelSet& kernels;
  int64_t threads;
  // Runs task(0) to task(count - 1), perhaps at once, and rethrows what one of them throws.
  void (*parallel_for)(int64_t count, const std::function<void(int64_t)>& task);
  // Waking and joining other threads, and moving their results between caches.
  double fork_cycles = 12000;

  Runtime serial() const { return {kernels, 1, parallel_for}; }
};

// Uninitialized, 64-byte-aligned buffers, valid while this object lives. The memory stays with the
// thread, so a call that has run before allocates nothing. Scopes may nest.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <typename T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  struct Pool;
  void* take_bytes(size_t bytes);

  Pool& pool_;
  size_t first_;
};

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

struct Grid {
  int64_t row_parts;
  int64_t column_parts;
};

// The grid, of at most one task a thread, whose slowest task ends first.
Grid choose_grid(const Runtime& runtime, const Work& work);

using Task = std::function<void(Range rows, Range columns)>;

// Runs `task` on each part of the output, under IEEE arithmetic. K is never split, so the grid
// cannot change a bit.
void run_tasks(const Runtime& runtime, const Work& work, const Task& task);

// Runs `product(index, runtime)` for each matrix of a batch: side by side if there are enough of
// them, and otherwise one after another, each on all threads.
void run_batch(const Runtime& runtime, int64_t count, double cycles_each,
               const std::function<void(int64_t, const Runtime&)>& product);

// Every set's tile height divides this.
constexpr int64_t kRowMultiple = 12;

}  // namespace fakelowp
