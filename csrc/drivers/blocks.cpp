#include "drivers/blocks.h"

#include <array>
#include <memory>
#include <optional>

#include "drivers/rotary.h"
#include "runtime/partition.h"

namespace fakelowp {
namespace {

constexpr int64_t kRowsInCache = 128;
constexpr double kSurelyWorthAThread = 1e6;  // cycles

Output into(float* rows, int64_t columns) { return {rows, Dtype::kFloat32, columns}; }

std::optional<NormOptions> norm_if(const Block& block, bool is_first) {
  return block.is_norm_first == is_first ? std::optional(block.norm) : std::nullopt;
}

// Each row's queries, keys and values, side by side.
class Projections {
 public:
  Projections(const KernelSet& kernels, const Block& block, const SelfAttention& self)
      : block_(block),
        self_(self),
        length_(block.x.rows / self.sequences),
        query_width_(block.layers.back().weight.inputs),
        key_width_(block.layers.size() == 2 ? query_width_ : block.layers[1].weight.outputs),
        stride_(spread_stride(query_width_ + 2 * key_width_)),
        rows_(new float[block.x.rows * stride_]) {
    const auto head_norm = [&](const Input& weight, std::optional<Norm>& norm) {
      if (!weight.present()) return;
      norm.emplace(kernels, NormOptions{weight, {}, block.norm.epsilon, false}, self.head_size,
                   scratch_);
    };
    head_norm(self.query_norm, query_norm_);
    head_norm(self.key_norm, key_norm_);
  }

  void compute(const Cpu& cpu) const {
    std::array<Output, 3> targets{};
    const size_t count = block_.layers.size() - 1;
    float* target = row(0);
    for (size_t i = 0; i < count; target += block_.layers[i++].weight.outputs) {
      targets[i] = into(target, stride_);
    }
    fused_linear(cpu, {.x = block_.x,
                       .layers = block_.layers.first(count),
                       .y = std::span(targets).first(count),
                       .norm = norm_if(block_, true)});
    run_ranges(cpu.threads, block_.x.rows, 1, static_cast<double>(stride_), [&](Range rows) {
      Scratch scratch;
      auto* angles = scratch.take<float>(2 * self_.head_size);
      for (int64_t index = rows.begin; index < rows.end; ++index) prepare(index, angles);
    });
  }

  Heads queries() const { return heads(0, query_width_); }
  Heads keys() const { return has_cache() ? self_.keys : heads(query_width_, key_width_); }
  Heads values() const {
    return has_cache() ? self_.values : heads(query_width_ + key_width_, key_width_);
  }

 private:
  bool has_cache() const { return self_.keys.first.present(); }
  float* row(int64_t index) const { return rows_.get() + index * stride_; }

  Heads heads(int64_t first, int64_t width) const {
    const int64_t size = self_.head_size;
    return {{row(0) + first, Dtype::kFloat32, length_, size, stride_, 1},
            self_.sequences,
            width / size,
            length_ * stride_,
            size};
  }

  // Norms and turns a row's queries and keys, and adds its keys and values to the cache.
  void prepare(int64_t index, float* angles) const {
    const int64_t size = self_.head_size;
    const int64_t sequence = index / length_;
    const Range position{index % length_, index % length_ + 1};
    const bool turns = self_.cos.first.present();
    if (turns) {
      read_floats(self_.cos.of(sequence, 0), position, {0, size}, angles, 0);
      read_floats(self_.sin.of(sequence, 0), position, {0, size}, angles + size, 0);
    }
    for (int64_t first = 0; first < query_width_ + key_width_; first += size) {
      float* head = row(index) + first;
      const std::optional<Norm>& norm = first < query_width_ ? query_norm_ : key_norm_;
      if (norm) norm->apply(head, head);
      if (turns) apply_rope(head, size, angles, angles + size);
    }
    if (!has_cache()) return;
    const int64_t place = self_.keys.first.rows - length_ + position.begin;
    append(row(index) + query_width_, self_.keys, sequence, place);
    append(row(index) + query_width_ + key_width_, self_.values, sequence, place);
  }

  static void append(const float* heads, const Heads& cache, int64_t sequence, int64_t place) {
    const int64_t size = cache.first.columns;
    for (int64_t head = 0; head < cache.count; ++head) {
      auto* target = const_cast<void*>(cache.of(sequence, head).address(place, 0));
      write_floats(heads + head * size, 0, {0, 1}, {0, size}, {target, cache.first.dtype, size});
    }
  }

  const Block& block_;
  const SelfAttention& self_;
  int64_t length_;
  int64_t query_width_;
  int64_t key_width_;
  int64_t stride_;
  std::unique_ptr<float[]> rows_;  // not scratch memory, which would keep a large batch's size
  Scratch scratch_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
};

void attend_at_once(const Cpu& cpu, const Block& block, const SelfAttention& self) {
  const int64_t rows = block.x.rows;
  const Projections projections(cpu.kernels, block, self);
  projections.compute(cpu);
  const int64_t width = block.layers.back().weight.inputs;
  const std::unique_ptr<float[]> mixed(new float[rows * width]);
  attention(cpu, projections.queries(), projections.keys(), projections.values(), self.options,
            into(mixed.get(), width));
  fused_linear(cpu, {.x = float_rows(mixed.get(), rows, width),
                     .layers = block.layers.last(1),
                     .y = {&block.y, 1},
                     .residual = block.x,
                     .norm = norm_if(block, false),
                     .is_norm_first = false});
}

SelfAttention part_of(SelfAttention self, Range sequences) {
  self.sequences = sequences.size();
  for (Heads* heads : {&self.options.mask, &self.cos, &self.sin, &self.keys, &self.values}) {
    if (!heads->first.present()) continue;
    heads->first = heads->of(sequences.begin, 0);
    heads->sequences = sequences.size();
  }
  return self;
}

}  // namespace

void feed_forward_block(const Cpu& cpu, const Block& block, Function function) {
  fused_linear(cpu, {.x = block.x,
                     .layers = block.layers.first(block.layers.size() - 1),
                     .y = {&block.y, 1},
                     .function = function,
                     .is_gated = block.layers.size() == 3,
                     .last = &block.layers.back(),
                     .residual = block.x,
                     .norm = block.norm,
                     .is_norm_first = block.is_norm_first});
}

void attention_block(const Cpu& cpu, const Block& block, const SelfAttention& self) {
  if (block.x.rows == 0) return;
  const int64_t length = block.x.rows / self.sequences;
  const int64_t together = std::max<int64_t>(kRowsInCache / length, 1);
  const int64_t jobs = ceil_div(self.sequences, together);
  // A few sequences at a time, so that their queries, keys and values never leave the cache.
  run_batch(cpu.threads, jobs, kSurelyWorthAThread, [&](int64_t job, const Threads& threads) {
    const Range sequences{job * together, std::min((job + 1) * together, self.sequences)};
    Block part = block;
    part.x = block.x.part({sequences.begin * length, sequences.end * length});
    part.y = block.y.from_row(sequences.begin * length);
    attend_at_once({cpu.kernels, threads}, part, part_of(self, sequences));
  });
}

}  // namespace fakelowp
