// Float32 attention. A block of rows gets all its scores, then their softmax, then its mix of the
// values. Both products are the float tile's chains of fused multiply-adds, in which a key of
// weight 0 changes nothing. That is why padding, a cache and the other queries cannot change a bit.
#include "drivers/attention.h"

#include <algorithm>
#include <cmath>

#include "base/narrow_float.h"
#include "drivers/attention_mask.h"
#include "drivers/attention_rows.h"
#include "drivers/head_panels.h"

namespace fakelowp {
namespace {

class FloatAttention {
 public:
  FloatAttention(const FloatingKernels& kernels, const AttentionCall& call, const AttentionJob& job)
      : kernels_(kernels),
        factor_(call.options.scale * kLog2OfE),
        values_(call.values.of(job.sequence, job.key_head)),
        block_(call, job, values_.columns, scratch_),
        panels_(kernels, call.keys.of(job.sequence, job.key_head), values_, block_.reach(),
                job.rows.size() > kFewRows, scratch_),
        queries_(block_matrix<float>(call.queries.first.columns, scratch_)),
        scores_(block_matrix<float>(block_.reach().size(), scratch_)),
        sums_(block_matrix<float>(values_.columns, scratch_)) {}

  void run(Range rows) {
    queries_.rows = scores_.rows = sums_.rows = rows.size();
    block_.move_to(rows);
    block_.for_each_head([&](const Input& queries, int64_t row, int64_t step) {
      read_head_rows(kernels_, queries, factor_,
                     {queries_.row(row), 0, queries_.columns, step * queries_.stride});
    });
    const Range keys = block_.keys();
    for (const Range part : Pieces{keys, kKeysAtOnce}) {
      panels_.score(queries_, part, scores_.part(part.minus(keys.begin)));
    }
    scores_.columns = round_up(keys.size(), kPanelWidth);
    block_.hide_unseen_keys(scores_);
    kernels_.attention_softmax(scores_, inverse_sums_);
    if (keys.size() == 0) std::fill_n(sums_.data, rows.size() * sums_.stride, 0.0F);
    for (const Range part : Pieces{keys, kKeysAtOnce}) {
      panels_.mix(scores_.part(part.minus(keys.begin)), part, sums_, part.begin == keys.begin);
    }
    if (store_finds_nan()) {
      for (int64_t r = 0; r < rows.size(); ++r) mix_with_care(r, keys);
      store_finds_nan();
    }
    block_.finish();
  }

 private:
  bool store_finds_nan() { return kernels_.scale_rows(sums_, inverse_sums_, block_.targets()); }

  // 0 times inf is NaN, so a hidden key could still spoil the sums. This passes over such keys.
  void mix_with_care(int64_t r, Range keys) {
    float* sums = sums_.row(r);
    if (largest_magnitude_bits(sums, sums_.columns) <= bits_of(INFINITY)) return;
    std::fill_n(sums, sums_.columns, 0.0F);
    Scratch scratch;
    auto* value = scratch.take<float>(sums_.columns);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const float weight = scores_.row(r)[key - keys.begin];
      if (weight == 0) continue;
      read_floats(values_, {key, key + 1}, {0, sums_.columns}, value, 0);
      for (int64_t k = 0; k < sums_.columns; ++k) sums[k] = std::fma(weight, value[k], sums[k]);
    }
  }

  const FloatingKernels& kernels_;
  float factor_;
  Input values_;
  Scratch scratch_;
  QueryBlock block_;
  HeadPanels panels_;
  MatrixView<float> queries_;
  MatrixView<float> scores_;
  MatrixView<float> sums_;
  float inverse_sums_[kAttentionBlockRows] = {};
};

}  // namespace

void attention(const Cpu& cpu, const Heads& queries, const Heads& keys, const Heads& values,
               const AttentionOptions& options, const Output& y) {
  const FloatingKernels& kernels = cpu.kernels.floating;
  const AttentionCall call{queries, keys, values, options, y};
  const double cycles = static_cast<double>(keys.first.columns + values.first.columns) /
                        kernels.multiply_float32.tuning.products_per_cycle;
  for_each_attention_job(cpu.threads, call, cycles, [&](const AttentionJob& job) {
    FloatAttention steps(kernels, call, job);
    for (const Range rows : Pieces{job.rows, kAttentionBlockRows}) steps.run(rows);
  });
}

}  // namespace fakelowp
