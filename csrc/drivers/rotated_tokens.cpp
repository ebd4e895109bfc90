#include "drivers/rotated_tokens.h"

#include "drivers/rotated.h"
#include "runtime/partition.h"

namespace fakelowp {

struct RotatedTokens::Picked final : ReadyRows {
  Picked(const RotatedTokens& all, std::span<const int64_t> tokens) : all(all), tokens(tokens) {}

  void copy(Range rows, const ByteRows& target) const override {
    const int64_t depth = all.weight_.depth;
    for (int64_t index = 0; index < rows.size(); ++index) {
      const int64_t token = tokens[rows.begin + index];
      std::copy_n(all.bytes_.get() + token * depth, depth, target.values.row(index));
      target.shifts[index] = all.scalings_[token].shift;
      target.scales[index] = all.scalings_[token].scale;
      target.magnitudes[index] = all.scalings_[token].magnitude;
    }
  }

  const RotatedTokens& all;
  std::span<const int64_t> tokens;
};

RotatedTokens::RotatedTokens(const Cpu& cpu, const Input& x, const RotatedWeight& weight)
    : weight_(weight), bytes_(new uint8_t[x.rows * weight.depth]), scalings_(x.rows) {
  weight.check_has_one_tap();
  const IntegerCall call{.x = x, .activations = Activations::kRow, .epilogue = {}};
  run_ranges(cpu.threads, x.rows, 1, static_cast<double>(2 * weight.depth), [&](Range part) {
    Scratch scratch;
    constexpr int64_t kRowsAtOnce = 4;
    QuantizedRows some(cpu.kernels.integer, call, {.capacity = kRowsAtOnce}, scratch);
    for (const Range rows : Pieces{part, kRowsAtOnce}) {
      some.load(rows, {nullptr, weight.factors.bytes, nullptr});
      for (int64_t i = 0; i < rows.size(); ++i) {
        std::copy_n(some.slice(i, 0), weight.depth, bytes_.get() + (rows.begin + i) * weight.depth);
        scalings_[rows.begin + i] = {some.shifts()[i], some.scales()[i], some.magnitudes()[i]};
      }
    }
  });
}

void RotatedTokens::multiply(const Cpu& cpu, std::span<const int64_t> tokens, Range outputs,
                             const Epilogue& epilogue) const {
  rotated_linear(cpu, Picked(*this, tokens), std::ssize(tokens), weight_.part(outputs), epilogue);
}

}  // namespace fakelowp
