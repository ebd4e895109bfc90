#include "drivers/experts.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "base/float_environment.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

// A busy expert is several jobs, so that the threads end together and its rows stay in L2.
constexpr int64_t kMostJobRows = 96;

struct Job {
  int64_t expert;
  std::span<const int64_t> slots;
};

// The largest first. `sorted` gets the slots' numbers, by expert.
std::vector<Job> jobs_for(std::span<const int64_t> experts, std::vector<int64_t>& sorted) {
  sorted.resize(experts.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  const auto expert_of = [experts](int64_t slot) { return experts[slot]; };
  std::ranges::stable_sort(sorted, {}, expert_of);
  std::vector<Job> jobs;
  for (std::span<const int64_t> rest = sorted; !rest.empty();) {
    const int64_t expert = experts[rest[0]];
    const int64_t count = std::ranges::upper_bound(rest, expert, {}, expert_of) - rest.begin();
    for (const Range part : even_pieces({0, count}, kMostJobRows, 8)) {
      jobs.push_back({expert, rest.subspan(part.begin, part.size())});
    }
    rest = rest.subspan(count);
  }
  std::ranges::stable_sort(jobs, std::greater(), [](const Job& job) { return job.slots.size(); });
  return jobs;
}

// Writes a row of `y` for each of the job's slots.
void run_job(const Cpu& cpu, const StackedWeight& weight, const ExpertsCall& call, const Job& job,
             const Output& y) {
  if (job.expert == call.count) {
    for (const int64_t slot : job.slots)
      std::memset(y.address(slot, 0), 0, y.columns * size_of(y.dtype));
    return;
  }
  const int64_t rows = std::ssize(job.slots);
  const int64_t each = weight.outputs / call.count;
  const Range own{job.expert * each, (job.expert + 1) * each};
  const Range outputs{round_down(own.begin, weight.cut),
                      std::min(round_up(own.end, weight.cut), weight.outputs)};
  const IeeeArithmetic ieee;
  Scratch scratch;
  auto* x = scratch.take<float>(rows * weight.inputs);
  auto* results = scratch.take<float>(rows * outputs.size());
  const int64_t slots_for_row = std::ssize(call.experts) / call.x.rows;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t source = job.slots[row] / slots_for_row;
    read_floats(call.x, {source, source + 1}, {0, weight.inputs}, x + row * weight.inputs, 0);
  }
  const Input bias =
      call.bias.present() ? call.bias.transposed().part(outputs).transposed() : Input{};
  weight.multiply(cpu, float_rows(x, rows, weight.inputs), outputs,
                  {.bias = bias, .y = {results, Dtype::kFloat32, outputs.size()}});
  const Sheet<float> sheet{results + (own.begin - outputs.begin), rows, y.columns, outputs.size()};
  if (call.gate) {
    cpu.kernels.store.finish({sheet,
                              *call.gate,
                              sheet.data,
                              sheet.stride,
                              {sheet.data + y.columns, rows, y.columns, sheet.stride}});
  }
  for (int64_t row = 0; row < rows; ++row) {
    write_floats(sheet.row(row), 0, {job.slots[row], job.slots[row] + 1}, {0, y.columns}, y);
  }
}

void add_shares(const Threads& threads, const ExpertsCall& call, const float* results) {
  const int64_t width = call.y.columns;
  const auto cycles = static_cast<double>(call.slots * width);
  run_ranges(threads, call.shares.rows, 1, cycles, [&](Range tokens) {
    Scratch scratch;
    auto* shares = scratch.take<float>(call.slots);
    auto* sums = scratch.take<float>(width);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      read_floats(call.shares, {token, token + 1}, {0, call.slots}, shares, 0);
      std::fill_n(sums, width, 0.0F);
      for (int64_t slot = 0; slot < call.slots; ++slot) {
        if (call.experts[token * call.slots + slot] == call.count) continue;
        const float* row = results + (token * call.slots + slot) * width;
        const float share = shares[slot];
        for (int64_t n = 0; n < width; ++n) sums[n] += share * row[n];
      }
      write_floats(sums, 0, {token, token + 1}, {0, width}, call.y);
    }
  });
}

}  // namespace

void experts_linear(const Cpu& cpu, const StackedWeight& weight, const ExpertsCall& call) {
  const int64_t width = call.y.columns;
  if (width == 0) return;
  const bool adds = call.shares.rows > 0;
  // Not scratch memory, which would keep a large batch's size.
  const std::unique_ptr<float[]> results(adds ? new float[call.experts.size() * width] : nullptr);
  const Output y = adds ? Output{results.get(), Dtype::kFloat32, width} : call.y;
  std::vector<int64_t> sorted;
  const std::vector<Job> jobs = jobs_for(call.experts, sorted);
  const double fetching = static_cast<double>(weight.inputs * width) / 8;
  run_batch(cpu.threads, std::ssize(jobs), fetching, [&](int64_t index, const Threads& threads) {
    run_job({cpu.kernels, threads}, weight, call, jobs[index], y);
  });
  if (adds) add_shares(cpu.threads, call, results.get());
}

}  // namespace fakelowp
