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
#include <cstring>

#include "base/narrow_float.h"
#include "drivers/attention_mask.h"
#include "drivers/head_panels.h"
#include "format/header.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

constexpr int64_t kBlockRows = kAttentionBlockRows;

Range unpadded(const AttentionOptions& options, int64_t sequence) {
  return {0, options.lengths.empty() ? INT64_MAX : options.lengths[sequence]};
}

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
        reach_{round_down(reach_of(rows.begin / sharers_).begin, kPanelWidth),
               reach_of((rows.end - 1) / sharers_).end},
        panels_(call.kernels, call.keys.of(sequence, key_head), values_, reach_,
                rows.size() > kBlockRows / 2, scratch_),
        queries_(sheet(call.queries.first.columns)),
        scores_(sheet(reach_.size())),
        sums_(sheet(values_.columns)),
        results_(sheet(values_.columns)),
        buffer_(scratch_.take<float>(std::max(reach_.size(), values_.columns))) {}

  void run(Range rows) {
    queries_.rows = scores_.rows = sums_.rows = rows.size();
    const Range keys = load_queries(rows);
    for (const Range part : Pieces{keys, kKeysAtOnce}) {
      panels_.score(columns_of<const float>(queries_, {0, queries_.columns}, {}), part,
                    columns_of<float>(scores_, part, keys));
    }
    scores_.columns = round_up(keys.size(), kPanelWidth);
    for (int64_t r = 0; r < rows.size(); ++r) hide_unseen_keys(r, keys);
    call_.kernels.weigh(scores_, inverse_sums_);
    if (keys.size() == 0) std::fill_n(sums_.data, rows.size() * sums_.stride, 0.0F);
    for (const Range part : Pieces{keys, kKeysAtOnce}) {
      panels_.mix(columns_of<const float>(scores_, part, keys), part, sums_,
                  part.begin == keys.begin);
    }
    if (!store_finds_nan()) return;
    for (int64_t r = 0; r < rows.size(); ++r) mix_with_care(r, keys);
    store_finds_nan();
  }

 private:
  struct Row {
    int64_t query;
    int64_t head;
    Range seen;  // of the keys
  };

  bool has_mask() const { return call_.options.mask.first.present(); }

  Input mask_of(int64_t query, int64_t head) const {
    return call_.options.mask.of(sequence_, head).part({query, query + 1});
  }

  Range reach_of(int64_t query) const {
    const int64_t keys = call_.keys.first.rows;
    return keys_within_reach(call_.options, keys - call_.queries.first.rows + query, keys)
        .clipped_to(unpadded(call_.options, sequence_));
  }

  Sheet<float> sheet(int64_t columns) {
    const int64_t stride = spread_stride(columns);
    return {scratch_.take<float>(kBlockRows * stride), 0, columns, stride};
  }

  template <typename T>
  static Sheet<T> columns_of(Sheet<float> sheet, Range part, Range all) {
    return {sheet.data + (part.begin - all.begin), sheet.rows, part.size(), sheet.stride};
  }

  // Returns the keys that any of the rows sees, from the start of a panel.
  Range load_queries(Range rows) {
    Range keys{reach_.end, 0};
    int64_t query = rows.begin / sharers_;
    int64_t sharer = rows.begin % sharers_;
    for (int64_t r = 0; r < rows.size(); ++r) {
      Range seen = reach_of(query);
      if (has_mask()) seen = without_hidden_ends(mask_of(query, first_head_ + sharer), seen);
      if (seen.size() > 0) keys = {std::min(keys.begin, seen.begin), std::max(keys.end, seen.end)};
      rows_[r] = {query, first_head_ + sharer, seen};
      sharer = sharer + 1 == sharers_ ? 0 : sharer + 1;
      if (sharer == 0) ++query;
    }
    for (int64_t r = 0; r < std::min(sharers_, rows.size()); ++r) {
      const Range queries{rows_[r].query, rows_[r].query + ceil_div(rows.size() - r, sharers_)};
      read_head_rows(call_.kernels, call_.queries.of(sequence_, rows_[r].head).part(queries),
                     call_.options.scale * kLog2OfE,
                     {queries_.row(r), 0, queries_.columns, sharers_ * queries_.stride});
    }
    return keys.size() > 0 ? Range{round_down(keys.begin, kPanelWidth), keys.end} : Range{};
  }

  void hide_unseen_keys(int64_t r, Range keys) {
    float* scores = scores_.row(r);
    const Range seen = rows_[r].seen.size() > 0 ? rows_[r].seen : Range{keys.begin, keys.begin};
    std::fill(scores, scores + (seen.begin - keys.begin), -INFINITY);
    std::fill(scores + (seen.end - keys.begin), scores + scores_.columns, -INFINITY);
    if (!has_mask()) return;
    apply_mask(mask_of(rows_[r].query, rows_[r].head), seen, scores + (seen.begin - keys.begin),
               buffer_);
  }

  // 0 times inf is NaN, so a hidden key could still spoil the sums. This passes over such keys.
  void mix_with_care(int64_t r, Range keys) {
    float* sums = sums_.row(r);
    if (largest_magnitude_bits(sums, sums_.columns) <= bits_of(INFINITY)) return;
    std::fill_n(sums, sums_.columns, 0.0F);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const float weight = scores_.row(r)[key - keys.begin];
      if (weight == 0) continue;
      read_floats(values_, {key, key + 1}, {0, sums_.columns}, buffer_, 0);
      for (int64_t k = 0; k < sums_.columns; ++k) sums[k] = std::fma(weight, buffer_[k], sums[k]);
    }
  }

  int64_t output_row(const Row& row) const {
    return sequence_ * call_.queries.first.rows + row.query;
  }

  // Other types than float32 go by way of a staging sheet.
  bool store_finds_nan() {
    const int64_t width = sums_.columns;
    const bool is_direct = call_.y.dtype == Dtype::kFloat32;
    float* targets[kBlockRows];
    for (int64_t r = 0; r < sums_.rows; ++r) {
      void* place = call_.y.address(output_row(rows_[r]), rows_[r].head * width);
      targets[r] = is_direct ? static_cast<float*>(place) : results_.row(r);
    }
    const auto sums = columns_of<const float>(sums_, {0, width}, {});
    const bool has_nan = call_.kernels.scale_rows(sums, inverse_sums_, targets);
    for (int64_t r = 0; r < sums_.rows && !is_direct; ++r) {
      const int64_t row = output_row(rows_[r]);
      const int64_t column = rows_[r].head * width;
      write_floats(targets[r], 0, {row, row + 1}, {column, column + width}, call_.y);
    }
    return has_nan;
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
  Sheet<float> results_;
  float* buffer_;
  Row rows_[kBlockRows] = {};
  float inverse_sums_[kBlockRows] = {};
};

}  // namespace

int64_t attention_job_rows(const Threads& threads, int64_t heads, int64_t rows) {
  // A job of fewer rows would spend much of its time on copying the keys.
  constexpr int64_t kLeastJobRows = 4 * kBlockRows;
  // Several jobs for each thread, so that they all end at about the same time.
  const int64_t wanted = threads.count == 1 ? 1 : ceil_div(4 * threads.count, heads);
  return std::max(round_up(ceil_div(rows, wanted), kBlockRows), kLeastJobRows);
}

void clear_padded_rows(std::span<const int64_t> lengths, int64_t positions, const Output& y) {
  for (int64_t sequence = 0; sequence < std::ssize(lengths) && y.columns > 0; ++sequence) {
    std::memset(y.address(sequence * positions + lengths[sequence], 0), 0,
                (positions - lengths[sequence]) * y.columns * size_of(y.dtype));
  }
}

void attention(const Cpu& cpu, const Heads& queries, const Heads& keys, const Heads& values,
               const AttentionOptions& options, const Output& y) {
  const int64_t heads = keys.sequences * keys.count;
  if (heads == 0 || queries.count == 0 || queries.first.rows == 0) return;
  const int64_t sharers = queries.count / keys.count;
  const int64_t rows = queries.first.rows * sharers;
  const int64_t job_rows = attention_job_rows(cpu.threads, heads, rows);
  const int64_t parts = ceil_div(rows, job_rows);
  // Fetching a key costs about as much as four rows' products with it.
  const auto products =
      static_cast<double>(keys.first.rows * (keys.first.columns + values.first.columns));
  const double cycles = products * static_cast<double>(std::min(rows, job_rows) + 4) /
                        cpu.kernels.floating.multiply_float32.tuning.products_per_cycle;
  const AttentionCall call{cpu.kernels.floating, queries, keys, values, options, y};
  clear_padded_rows(options.lengths, queries.first.rows, y);
  run_jobs(cpu.threads, parts * heads, cycles, [&](int64_t index) {
    const int64_t part = parts - 1 - index / heads;  // later queries may see more keys
    const int64_t sequence = index % heads / keys.count;
    const int64_t end = std::min(queries.first.rows, unpadded(options, sequence).end) * sharers;
    const Range own{part * job_rows, std::min((part + 1) * job_rows, end)};
    if (own.size() <= 0) return;
    AttentionJob job(call, sequence, index % keys.count, own);
    for (const Range block : Pieces{own, kBlockRows}) job.run(block);
  });
}

}  // namespace fakelowp
