// What float and integer attention share: which rows make a job, which keys each row sees, and
// where its result goes. A job is some queries of one key head. The query heads that share that
// head are simply more rows, so a single query in three heads reads its keys once:
//
//     row    0     1     2     3     4
//     query  0     0     0     1     1   ...
//     head   0     1     2     0     1
#pragma once

#include <algorithm>
#include <functional>

#include "drivers/attention.h"
#include "format/header.h"
#include "runtime/scratch.h"

namespace fakelowp {

struct AttentionCall {
  const Heads& queries;
  const Heads& keys;
  const Heads& values;
  const AttentionOptions& options;
  const Output& y;

  int64_t sharers() const { return queries.count / keys.count; }
  int64_t rows() const { return queries.first.rows * sharers(); }  // of each key head
};

struct AttentionJob {
  int64_t sequence;
  int64_t key_head;
  Range rows;
};

// `products` is what one row does with one key, in cycles.
void for_each_attention_job(const Threads& threads, const AttentionCall& call, double products,
                            const std::function<void(const AttentionJob&)>& run);

// Room for a block's rows.
template <typename T>
MatrixView<T> block_matrix(int64_t columns, Scratch& scratch) {
  const int64_t stride = spread_stride(columns);
  return {scratch.take<T>(kAttentionBlockRows * stride), 0, columns, stride};
}

// At most kAttentionBlockRows of a job's rows at a time. Ranges of keys start at a multiple of
// kPanelWidth.
class QueryBlock {
 public:
  QueryBlock(const AttentionCall& call, const AttentionJob& job, int64_t result_width,
             Scratch& scratch);

  // The keys that any of the job's rows may see, and those that any of this block's rows sees.
  Range reach() const { return reach_; }
  Range keys() const { return keys_; }

  void move_to(Range rows);

  // Calls `read(queries, row, step)` for each head. Its queries are every step-th row from that
  // one.
  template <typename Read>
  void for_each_head(const Read& read) const {
    for (int64_t r = 0; r < std::min(sharers_, count_); ++r) {
      const Range queries{rows_[r].query, rows_[r].query + ceil_div(count_ - r, sharers_)};
      read(call_.queries.of(sequence_, rows_[r].head).part(queries), r, sharers_);
    }
  }

  // Applies the mask to scores that start at `keys()`, and hides all that a row does not see.
  void hide_unseen_keys(MatrixView<float> scores) const;

  // Where each row's float32 result goes. Results of other types wait there for `finish`.
  float* const* targets() const { return targets_; }
  void finish() const;

 private:
  struct Row {
    int64_t query;
    int64_t head;
    Range seen;  // of the keys
  };

  bool has_mask() const { return call_.options.mask.first.present(); }
  Input mask_of(const Row& row) const;
  Range reach_of(int64_t query) const;
  int64_t output_row(const Row& row) const {
    return sequence_ * call_.queries.first.rows + row.query;
  }

  const AttentionCall& call_;
  int64_t sequence_;
  int64_t sharers_;  // query heads for each key head
  int64_t first_head_;
  Range reach_;
  Range keys_;
  int64_t count_ = 0;
  MatrixView<float> staging_;
  float* mask_buffer_;
  Row* rows_;
  float** targets_;
};

}  // namespace fakelowp
