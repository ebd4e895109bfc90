#include "drivers/rotary.h"

#include <cmath>

#include "base/wide_vectors.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

struct CosSin {
  double cos;
  double sin;
};

// A library's sin and cos differ in their last bits from one machine to the next.
CosSin cos_and_sin(double angle) {
  // pi / 2 in two parts. The first has 24 bits, so that its multiples are exact.
  constexpr double kQuarterTurn = 0x1.921fb6p0;
  constexpr double kItsError = -0x1.777a5cf72cecep-25;
  const double quarters = std::nearbyint(angle / (kQuarterTurn + kItsError));
  const double rest = (angle - quarters * kQuarterTurn) - quarters * kItsError;
  const double square = rest * rest;
  double cos = 1;
  double sin = 1;
  for (int n = 12; n > 0; n -= 2) {  // Taylor's series, from the inside out
    cos = 1 - cos * square * (1.0 / (n * (n - 1)));
    sin = 1 - sin * square * (1.0 / (n * (n + 1)));
  }
  sin *= rest;
  const double quadrant = quarters - 4 * std::floor(quarters / 4);
  if (quadrant == 1) return {-sin, cos};
  if (quadrant == 2) return {-cos, -sin};
  return quadrant == 3 ? CosSin{sin, -cos} : CosSin{cos, sin};
}

// The target may be the head itself.
void turn_pairs(const float* head, int64_t half, const float* cos, const float* sin,
                float* target) {
  for (int64_t k = 0; k < half; ++k) {
    const float first = head[k];
    const float second = head[k + half];
    target[k] = first * cos[k] - second * sin[k];
    target[k + half] = second * cos[k + half] + first * sin[k + half];
  }
}

}  // namespace

void rotary_row(int64_t position, std::span<const float> frequencies, float scale, float* cos,
                float* sin) {
  const int64_t half = std::ssize(frequencies);
  for (int64_t k = 0; k < half; ++k) {
    const CosSin turn = cos_and_sin(static_cast<float>(position) * frequencies[k]);
    cos[k] = cos[k + half] = static_cast<float>(turn.cos) * scale;
    sin[k] = sin[k + half] = static_cast<float>(turn.sin) * scale;
  }
}

void apply_rope(float* head, int64_t count, const float* cos, const float* sin) {
  turn_pairs(head, count / 2, cos, sin, head);
}

void apply_rope(const Threads& threads, const Heads& x, const Heads& cos, const Heads& sin,
                float* y) {
  const int64_t positions = x.first.rows;
  const Range features{0, x.first.columns};
  const int64_t width = x.count * features.end;
  run_ranges(threads, x.sequences * positions, 1, static_cast<double>(width), [&](Range rows) {
    Scratch scratch;
    auto* cosines = scratch.take<float>(features.end);
    auto* sines = scratch.take<float>(features.end);
    auto* copy = scratch.take<float>(features.end);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t sequence = row / positions;
      const Range position{row % positions, row % positions + 1};
      read_floats(cos.of(sequence, 0), position, features, cosines, 0);
      read_floats(sin.of(sequence, 0), position, features, sines, 0);
      on_wide_vectors([&] {
        for (int64_t head = 0; head < x.count; ++head) {
          const Input source = x.of(sequence, head).part(position);
          float* __restrict target = y + row * width + head * features.end;
          if (!source.has_float_rows()) read_floats(source, {0, 1}, features, copy, 0);
          turn_pairs(source.has_float_rows() ? static_cast<const float*>(source.data) : copy,
                     features.end / 2, cosines, sines, target);
        }
      });
    }
  });
}

}  // namespace fakelowp
