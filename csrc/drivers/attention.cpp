// The attention driver. A job is some queries of one key head. The query heads that share that head
// are simply more rows, so a single query in three heads reads its keys once:
//
//     row    0     1     2     3     4
//     query  0     0     0     1     1   ...
//     head   0     1     2     0     1
//
// A block of rows gets all its scores, then their softmax, then its mix of the values. Both
// products are the float tile's chains of fused multiply-adds, in which a key of weight 0 changes
// nothing. That is why padding, a cache and the other queries cannot change a bit.
#include "drivers/attention.h"

#include <algorithm>
#include <cmath>

#include "base/narrow_float.h"
#include "drivers/attention_mask.h"
#include "drivers/head_panels.h"
#include "format/header.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

constexpr int64_t kBlockRows = 24;
// A job of fewer rows would spend much of its time on copying the keys.
constexpr int64_t kLeastJobRows = 4 * kBlockRows;

struct AttentionCall {
  const FloatingKernels& kernels;
  const Heads& queries;
  const Heads& keys;
  const Heads& values;
  const AttentionOptions& options;
  const Output& y;
};

class AttentionJob {
 public:
  AttentionJob(const AttentionCall& call, int64_t sequence, int64_t key_head, Range rows)
      : call_(call),
        sequence_(sequence),
        sharers_(call.queries.count / call.keys.count),
        first_head_(key_head * sharers_),
        values_(call.values.of(sequence, key_head)),
        reach_{round_down(reach_of(rows.begin).begin, kPanelWidth), reach_of(rows.end - 1).end},
        panels_(call.kernels, call.keys.of(sequence, key_head), values_, reach_,
                rows.size() > kBlockRows / 2, scratch_),
        queries_(sheet(call.queries.first.columns)),
        scores_(sheet(reach_.size())),
        sums_(sheet(values_.columns)),
        buffer_(scratch_.take<float>(std::max(reach_.size(), values_.columns))) {}

  void run(Range rows) {
    queries_.rows = scores_.rows = sums_.rows = rows.size();
    const Range keys = load_queries(rows);
    const Sheet<const float> queries{queries_.data, rows.size(), queries_.columns, queries_.stride};
    for (const Range part : Pieces{keys, kKeysAtOnce}) {
      panels_.score(queries, part, columns_of<float>(scores_, part, keys));
    }
    for (int64_t r = 0; r < rows.size(); ++r) inverse_sums_[r] = weigh(rows.begin + r, r, keys);
    if (keys.size() == 0) std::fill_n(sums_.data, rows.size() * sums_.stride, 0.0F);
    for (const Range part : Pieces{keys, kKeysAtOnce}) {
      panels_.mix(columns_of<const float>(scores_, part, keys), part, sums_,
                  part.begin == keys.begin);
    }
    for (int64_t r = 0; r < rows.size(); ++r) store(rows.begin + r, r, keys);
  }

 private:
  int64_t query_of(int64_t row) const { return row / sharers_; }
  int64_t head_of(int64_t row) const { return first_head_ + row % sharers_; }
  bool has_mask() const { return call_.options.mask.first.present(); }

  Input row_of(const Heads& heads, int64_t row) const {
    return heads.of(sequence_, head_of(row)).part({query_of(row), query_of(row) + 1});
  }

  Range reach_of(int64_t row) const {
    const int64_t keys = call_.keys.first.rows;
    return keys_within_reach(call_.options, keys - call_.queries.first.rows + query_of(row), keys);
  }

  // An odd number of cache lines wide, so that a tile's rows fall into different cache sets.
  Sheet<float> sheet(int64_t columns) {
    const int64_t stride = round_up(columns, kPanelWidth) | kPanelWidth;
    return {scratch_.take<float>(kBlockRows * stride), 0, columns, stride};
  }

  template <typename T>
  static Sheet<T> columns_of(Sheet<float> scores, Range part, Range all) {
    return {scores.data + (part.begin - all.begin), scores.rows, part.size(), scores.stride};
  }

  // Returns the keys that any of the rows sees, from the start of a panel.
  Range load_queries(Range rows) {
    const float scale = call_.options.scale * kLog2OfE;
    Range keys{reach_.end, 0};
    for (int64_t r = 0; r < rows.size(); ++r) {
      const int64_t row = rows.begin + r;
      float* query = queries_.row(r);
      read_floats(row_of(call_.queries, row), {0, 1}, {0, queries_.columns}, query, 0);
      for (int64_t k = 0; k < queries_.columns; ++k) query[k] *= scale;
      Range& seen = seen_[r] = reach_of(row);
      if (has_mask()) seen = without_hidden_ends(row_of(call_.options.mask, row), seen);
      if (seen.size() > 0) keys = {std::min(keys.begin, seen.begin), std::max(keys.end, seen.end)};
    }
    return keys.size() > 0 ? Range{round_down(keys.begin, kPanelWidth), keys.end} : Range{};
  }

  // Turns a row of scores into weights, and returns the inverse of their sum.
  float weigh(int64_t row, int64_t r, Range keys) {
    float* scores = scores_.row(r);
    const int64_t count = round_up(keys.size(), kPanelWidth);
    const Range seen = seen_[r].size() > 0 ? seen_[r] : Range{keys.begin, keys.begin};
    std::fill(scores, scores + (seen.begin - keys.begin), -INFINITY);
    std::fill(scores + (seen.end - keys.begin), scores + count, -INFINITY);
    if (has_mask()) {
      apply_mask(row_of(call_.options.mask, row), seen, scores + (seen.begin - keys.begin),
                 buffer_);
    }
    return call_.kernels.exponentiate(scores, count);
  }

  // 0 times inf is NaN, so a hidden key could still spoil the sums. This passes over such keys.
  void mix_with_care(int64_t r, Range keys) {
    float* sums = sums_.row(r);
    std::fill_n(sums, sums_.columns, 0.0F);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const float weight = scores_.row(r)[key - keys.begin];
      if (weight == 0) continue;
      read_floats(values_, {key, key + 1}, {0, sums_.columns}, buffer_, 0);
      for (int64_t k = 0; k < sums_.columns; ++k) sums[k] = std::fma(weight, buffer_[k], sums[k]);
    }
  }

  void store(int64_t row, int64_t r, Range keys) {
    float* sums = sums_.row(r);
    const int64_t width = sums_.columns;
    if (largest_magnitude_bits(sums, width) > bits_of(INFINITY)) mix_with_care(r, keys);
    const float inverse_sum = inverse_sums_[r];
    // Adding 0 turns -0 into +0, as a hidden key at the end of the chain would have.
    for (int64_t k = 0; k < width; ++k) sums[k] = sums[k] * inverse_sum + 0.0F;
    const int64_t query = sequence_ * call_.queries.first.rows + query_of(row);
    write_floats(sums, 0, {query, query + 1}, {head_of(row) * width, (head_of(row) + 1) * width},
                 call_.y);
  }

  const AttentionCall& call_;
  int64_t sequence_;
  int64_t sharers_;  // query heads for each key head
  int64_t first_head_;
  Input values_;
  Range reach_;
  Scratch scratch_;
  HeadPanels panels_;
  Sheet<float> queries_;
  Sheet<float> scores_;
  Sheet<float> sums_;
  float* buffer_;
  Range seen_[kBlockRows];
  float inverse_sums_[kBlockRows] = {};
};

}  // namespace

void attention(const Cpu& cpu, const Heads& queries, const Heads& keys, const Heads& values,
               const AttentionOptions& options, const Output& y) {
  const int64_t heads = keys.sequences * keys.count;
  if (heads == 0 || queries.count == 0 || queries.first.rows == 0) return;
  const int64_t rows = queries.first.rows * (queries.count / keys.count);
  // Several jobs for each thread, so that they all end at about the same time.
  const int64_t wanted = cpu.threads.count == 1 ? 1 : ceil_div(4 * cpu.threads.count, heads);
  const int64_t job_rows = std::max(round_up(ceil_div(rows, wanted), kBlockRows), kLeastJobRows);
  const int64_t parts = ceil_div(rows, job_rows);
  // Fetching a key costs about as much as four rows' products with it.
  const auto products =
      static_cast<double>(keys.first.rows * (keys.first.columns + values.first.columns));
  const double cycles = products * static_cast<double>(std::min(rows, job_rows) + 4) /
                        cpu.kernels.floating.multiply_float32.tuning.products_per_cycle;
  const AttentionCall call{cpu.kernels.floating, queries, keys, values, options, y};
  run_jobs(cpu.threads, parts * heads, cycles, [&](int64_t index) {
    const int64_t part = parts - 1 - index / heads;  // later queries may see more keys
    const Range own{part * job_rows, std::min((part + 1) * job_rows, rows)};
    AttentionJob job(call, index % heads / keys.count, index % keys.count, own);
    for (const Range block : Pieces{own, kBlockRows}) job.run(block);
  });
}

}  // namespace fakelowp
