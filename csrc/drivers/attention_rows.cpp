#include "drivers/attention_rows.h"

#include <cmath>

#include "drivers/attention_mask.h"
#include "runtime/partition.h"

namespace fakelowp {
namespace {

Range unpadded(const AttentionOptions& options, int64_t sequence) {
  return {0, options.lengths.empty() ? INT64_MAX : options.lengths[sequence]};
}

// Threads write neighbouring heads, so another core may hold these lines. Claiming them all early
// keeps the stores from waiting for one after the other.
void prefetch_for_writing(const void* first, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) {
    const char* line = static_cast<const char*>(first) + offset;
#ifdef __x86_64__
    asm volatile("prefetchw %0" : : "m"(*line));  // the builtin would only read, without -mprfchw
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

}  // namespace

int64_t attention_job_rows(const Threads& threads, int64_t heads, int64_t rows) {
  // A job of fewer rows would spend much of its time on copying the keys.
  constexpr int64_t kLeastJobRows = 4 * kAttentionBlockRows;
  // Several jobs for each thread, so that they all end at about the same time.
  const int64_t wanted = threads.count == 1 ? 1 : ceil_div(4 * threads.count, heads);
  return std::max(round_up(ceil_div(rows, wanted), kAttentionBlockRows), kLeastJobRows);
}

void for_each_attention_job(const Threads& threads, const AttentionCall& call, double products,
                            const std::function<void(const AttentionJob&)>& run) {
  const int64_t heads = call.keys.sequences * call.keys.count;
  if (heads == 0 || call.rows() == 0) return;
  const int64_t positions = call.queries.first.rows;
  const int64_t job_rows = attention_job_rows(threads, heads, call.rows());
  const int64_t parts = ceil_div(call.rows(), job_rows);
  // Fetching a key costs about as much as four rows' products with it.
  const double cycles =
      products * static_cast<double>(call.keys.first.rows * (std::min(call.rows(), job_rows) + 4));
  run_jobs(threads, parts * heads, cycles, [&](int64_t index) {
    const int64_t part = parts - 1 - index / heads;  // later queries may see more keys
    const int64_t sequence = index % heads / call.keys.count;
    const int64_t end = std::min(positions, unpadded(call.options, sequence).end) * call.sharers();
    const Range rows{part * job_rows, std::min((part + 1) * job_rows, end)};
    if (rows.size() > 0) run({sequence, index % call.keys.count, rows});
  });
}

QueryBlock::QueryBlock(const AttentionCall& call, const AttentionJob& job, int64_t result_width,
                       Scratch& scratch)
    : call_(call),
      sequence_(job.sequence),
      sharers_(call.sharers()),
      first_head_(job.key_head * sharers_),
      reach_{round_down(reach_of(job.rows.begin / sharers_).begin, kPanelWidth),
             reach_of((job.rows.end - 1) / sharers_).end},
      staging_(block_matrix<float>(result_width, scratch)),
      mask_buffer_(scratch.take<float>(reach_.size())),
      rows_(scratch.take<Row>(kAttentionBlockRows)),
      targets_(scratch.take<float*>(kAttentionBlockRows)) {}

Input QueryBlock::mask_of(const Row& row) const {
  return call_.options.mask.of(sequence_, row.head).part({row.query, row.query + 1});
}

Range QueryBlock::reach_of(int64_t query) const {
  const int64_t keys = call_.keys.first.rows;
  return keys_within_reach(call_.options, keys - call_.queries.first.rows + query, keys)
      .clipped_to(unpadded(call_.options, sequence_));
}

void QueryBlock::move_to(Range rows) {
  count_ = rows.size();
  Range keys{reach_.end, 0};
  int64_t query = rows.begin / sharers_;
  int64_t sharer = rows.begin % sharers_;
  for (int64_t r = 0; r < count_; ++r) {
    Row& row = rows_[r] = {query, first_head_ + sharer, reach_of(query)};
    if (has_mask()) row.seen = without_hidden_ends(mask_of(row), row.seen);
    if (row.seen.size() > 0) {
      keys = {std::min(keys.begin, row.seen.begin), std::max(keys.end, row.seen.end)};
    }
    void* place = call_.y.address(output_row(row), row.head * staging_.columns);
    targets_[r] = call_.y.dtype == Dtype::kFloat32 ? static_cast<float*>(place) : staging_.row(r);
    prefetch_for_writing(place, staging_.columns * size_of(call_.y.dtype));
    sharer = sharer + 1 == sharers_ ? 0 : sharer + 1;
    if (sharer == 0) ++query;
  }
  keys_ = keys.size() > 0 ? Range{round_down(keys.begin, kPanelWidth), keys.end} : Range{};
}

void QueryBlock::hide_unseen_keys(MatrixView<float> scores) const {
  for (int64_t r = 0; r < count_; ++r) {
    const Range seen = rows_[r].seen.size() > 0 ? rows_[r].seen : Range{keys_.begin, keys_.begin};
    float* first = scores.row(r) + (seen.begin - keys_.begin);
    std::fill(scores.row(r), first, -INFINITY);
    std::fill(first + seen.size(), scores.row(r) + scores.columns, -INFINITY);
    if (has_mask()) apply_mask(mask_of(rows_[r]), seen, first, mask_buffer_);
  }
}

void QueryBlock::finish() const {
  for (int64_t r = 0; r < count_ && call_.y.dtype != Dtype::kFloat32; ++r) {
    const int64_t row = output_row(rows_[r]);
    const int64_t column = rows_[r].head * staging_.columns;
    write_floats(targets_[r], 0, {row, row + 1}, {column, column + staging_.columns}, call_.y);
  }
}

}  // namespace fakelowp
