#include "drivers/bags.h"

#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

// Bags may differ in size, so threads take a few at a time, with about this many rows in all.
constexpr int64_t kJobRows = 1024;
constexpr int64_t kBytesAhead = 4096;

}  // namespace

void pool_bags(const Cpu& cpu, const Table& table, const BagsCall& call) {
  const int64_t bags = std::ssize(call.offsets) - 1;
  if (bags == 0 || table.inputs == 0) return;
  const int64_t rows_each = std::ssize(call.indices) / bags + 1;
  const int64_t job_bags =
      std::min(ceil_div(kJobRows, rows_each), ceil_div(bags, cpu.threads.count));
  const int64_t row_cycles = 20 + table.row_bytes / 4;
  const auto cycles = static_cast<double>(job_bags * rows_each * row_cycles);
  const int64_t ahead = ceil_div(kBytesAhead, table.row_bytes + 64);
  run_jobs(cpu.threads, ceil_div(bags, job_bags), cycles, [&](int64_t job) {
    const bool is_direct = call.y.dtype == Dtype::kFloat32;
    Scratch scratch;
    auto* staging = scratch.take<float>(is_direct ? 0 : table.inputs);
    for (int64_t bag = job * job_bags; bag < std::min((job + 1) * job_bags, bags); ++bag) {
      cpu.kernels.floating.pool_rows(
          {&table,
           call.indices,
           call.weights,
           call.padding,
           call.pooling,
           ahead,
           {call.offsets[bag], call.offsets[bag + 1]},
           is_direct ? static_cast<float*>(call.y.address(bag, 0)) : staging});
      if (!is_direct) write_floats(staging, 0, {bag, bag + 1}, {0, table.inputs}, call.y);
    }
  });
}

}  // namespace fakelowp
