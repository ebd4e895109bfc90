// Integer attention. Each key and value is quantized by itself, and each weight against its row's
// largest. Every sum is then one of integers, which neither order nor padding can change. So
// threads can also share one head's keys.
#include <algorithm>
#include <deque>

#include "drivers/attention.h"
#include "drivers/attention_mask.h"
#include "drivers/attention_rows.h"
#include "drivers/head_panels.h"
#include "drivers/quantized_heads.h"
#include "runtime/partition.h"

namespace fakelowp {
namespace {

// For each score, beside its two products.
constexpr double kOtherCycles = 4;
// What a short text spends on panels, for each score. A long one is worth all threads in any case.
constexpr double kPanelCycles = 4;

// The steps of one job. It takes its memory from `scratch` at the start, and then no more.
class IntegerAttention {
 public:
  // Each of `shares` is some of the keys, and has sums of its own.
  IntegerAttention(const KernelSet& kernels, const AttentionCall& call, const AttentionJob& job,
                   int64_t shares, Scratch& scratch)
      : kernels_(kernels),
        options_(call.options),
        block_(call, job, value_features(call.values.first), scratch),
        head_(kernels, call.keys.of(job.sequence, job.key_head),
              call.values.of(job.sequence, job.key_head), block_.reach(),
              job.rows.size() > kFewRows, scratch),
        queries_(room_for_codes(kAttentionBlockRows, call.queries.first.columns, scratch)),
        scores_(block_matrix<float>(padded(block_.reach().size()), scratch)),
        shares_(shares),
        width_(value_features(call.values.first)),
        share_size_(std::min(job.rows.size(), kAttentionBlockRows) * spread_stride(width_)),
        sums_(scratch.take<uint32_t>(shares * share_size_)),
        totals_(scratch.take<double>(shares * share_size_)),
        score_factors_(scratch.take<float>(kAttentionBlockRows)),
        result_factors_(scratch.take<float>(kAttentionBlockRows)) {}

  void load(Range rows) {
    queries_.rows = scores_.rows = rows.size();
    block_.move_to(rows);
    block_.for_each_head([&](const Input& queries, int64_t row, int64_t step) {
      quantize_rows(kernels_, HeadKind::kQueries, queries, queries_.row(row),
                    step * queries_.stride);
    });
    const float factor =
        options_.softcap > 0 ? options_.scale / options_.softcap : options_.scale * kLog2OfE;
    for (int64_t r = 0; r < rows.size(); ++r) score_factors_[r] = scale_of(queries_, r) * factor;
  }

  void score(int64_t share) const {
    const Range keys = keys_of(share);
    if (keys.size() == 0) return;
    const MatrixView<float> scores = scores_.part(keys.minus(block_.keys().begin));
    head_.score(queries_, score_factors_, keys, scores);
    if (options_.softcap > 0) kernels_.attention.cap_scores(scores, options_.softcap * kLog2OfE);
  }

  void attention_softmax() {
    const Range keys = block_.keys();
    scores_.columns = padded(keys.size());
    block_.hide_unseen_keys(scores_);
    kernels_.attention.attention_softmax(
        scores_, head_.value_scales(std::max(keys.begin, block_.reach().begin)), result_factors_);
  }

  void mix(int64_t share) const {
    const Range keys = keys_of(share);
    head_.mix(weights() + 2 * (keys.begin - block_.keys().begin), 4 * scores_.stride, keys,
              sums_of(share), totals_ + share * share_size_);
  }

  void store() const {
    const MatrixView<uint32_t> sums = sums_of(0);
    const bool is_wide = shares_ > 1 || has_totals(0);
    if (is_wide && !has_totals(0)) std::fill_n(totals_, share_size_, 0.0);
    for (int64_t share = 1; share < shares_; ++share) {
      kernels_.store.add_to_wide(sums_of(share), {totals_, sums.rows, sums.columns, sums.stride});
      for (int64_t i = 0; i < share_size_ && has_totals(share); ++i) {
        totals_[i] += totals_[share * share_size_ + i];
      }
    }
    kernels_.attention.store(
        {sums, is_wide ? totals_ : nullptr, result_factors_, block_.targets()});
    block_.finish();
  }

  // For one share.
  void mix_and_store() const {
    if (!head_.mixes_in_one_pass(block_.keys())) {
      mix(0);
      return store();
    }
    kernels_.attention.mix_and_store(
        {head_.product_with_values(weights(), 4 * scores_.stride, block_.keys()), scores_.rows,
         width_, result_factors_, block_.targets()});
    block_.finish();
  }

 private:
  const uint8_t* weights() const { return reinterpret_cast<const uint8_t*>(scores_.data); }
  static int64_t padded(int64_t keys) { return round_up(keys, kPanelWidth); }
  bool has_totals(int64_t share) const { return keys_of(share).size() > kKeysInNarrowSum; }

  Range keys_of(int64_t share) const {
    const Range keys = block_.keys();
    if (shares_ == 1) return keys;
    const int64_t size = padded(ceil_div(keys.size(), shares_));
    const int64_t first = std::min(keys.begin + share * size, keys.end);
    return {first, std::min(first + size, keys.end)};
  }

  MatrixView<uint32_t> sums_of(int64_t share) const {
    return {sums_ + share * share_size_, scores_.rows, width_, spread_stride(width_)};
  }

  const KernelSet& kernels_;
  const AttentionOptions& options_;
  QueryBlock block_;
  IntegerHead head_;
  MatrixView<uint8_t> queries_;
  MatrixView<float> scores_;  // and then the weights
  int64_t shares_;
  int64_t width_;
  int64_t share_size_;
  uint32_t* sums_;
  double* totals_;
  float* score_factors_;
  float* result_factors_;
};

// As when a small model generates after a long prompt: whole heads would leave threads idle.
bool threads_should_share_heads(const Threads& threads, const AttentionCall& call) {
  const int64_t heads = call.keys.sequences * call.keys.count;
  return heads % threads.count != 0 && heads < 4 * threads.count && call.rows() <= kFewRows &&
         call.keys.first.rows >= 2 * kKeysAtOnce * threads.count;
}

void share_heads(const Cpu& cpu, const AttentionCall& call, double products) {
  const int64_t shares = cpu.threads.count;
  Scratch scratch;
  std::deque<IntegerAttention> heads;
  for_each_attention_job({}, call, products, [&](const AttentionJob& job) {
    heads.emplace_back(cpu.kernels, call, job, shares, scratch).load(job.rows);
  });
  const int64_t count = std::ssize(heads);
  const double cycles = products * static_cast<double>(call.keys.first.rows * (call.rows() + 4));
  const double share_cycles = cycles / static_cast<double>(2 * shares);
  run_jobs(cpu.threads, count * shares, share_cycles,
           [&](int64_t i) { heads[i / shares].score(i % shares); });
  run_jobs(cpu.threads, count, cycles / 8, [&](int64_t i) { heads[i].attention_softmax(); });
  run_jobs(cpu.threads, count * shares, share_cycles,
           [&](int64_t i) { heads[i / shares].mix(i % shares); });
  run_jobs({}, count, 0, [&](int64_t i) { heads[i].store(); });
}

}  // namespace

void integer_attention(const Cpu& cpu, const Heads& queries, const Heads& keys, const Heads& values,
                       const AttentionOptions& options, const Output& y) {
  const AttentionCall call{queries, keys, values, options, y};
  const double products = static_cast<double>(queries.first.columns + values.first.columns) /
                              cpu.kernels.attention.products_per_cycle +
                          kOtherCycles + (call.rows() > kFewRows ? kPanelCycles : 0);
  if (threads_should_share_heads(cpu.threads, call)) return share_heads(cpu, call, products);
  for_each_attention_job(cpu.threads, call, products, [&](const AttentionJob& job) {
    Scratch scratch;
    IntegerAttention steps(cpu.kernels, call, job, 1, scratch);
    for (const Range rows : Pieces{job.rows, kAttentionBlockRows}) {
      steps.load(rows);
      steps.score(0);
      steps.attention_softmax();
      steps.mix_and_store();
    }
  });
}

}  // namespace fakelowp
