#include "drivers/batch_norm.h"

#include <cmath>

#include "base/float_environment.h"
#include "runtime/partition.h"

namespace fakelowp {

Affine affine_of(const BatchNorm& norm, Scratch& scratch) {
  const IeeeArithmetic ieee;
  const int64_t channels = norm.mean.columns;
  const auto floats = [&](const Input& row, float absent) {
    auto* values = scratch.take<float>(channels);
    if (row.present()) {
      read_floats(row, {0, 1}, {0, channels}, values, 0);
    } else {
      std::fill_n(values, channels, absent);
    }
    return values;
  };
  const float* means = floats(norm.mean, 0);
  const float* variances = floats(norm.variance, 1);
  float* scales = floats(norm.weight, 1);
  float* shifts = floats(norm.bias, 0);
  for (int64_t channel = 0; channel < channels; ++channel) {
    scales[channel] /= std::sqrt(variances[channel] + norm.epsilon);
    shifts[channel] -= means[channel] * scales[channel];
  }
  return {scales, shifts};
}

void apply_affine(const Cpu& cpu, Affine affine, int64_t channels, bool channels_last,
                  const Input& x, const Output& y) {
  if (x.columns == 0) return;
  run_ranges(cpu.threads, x.rows, 1, static_cast<double>(x.columns) / 4, [&](Range share) {
    Scratch scratch;
    const bool is_float = x.dtype == Dtype::kFloat32;
    auto* staging = scratch.take<float>(is_float ? 0 : x.columns);
    for (int64_t row = share.begin; row < share.end; ++row) {
      if (!is_float) read_floats(x, {row, row + 1}, {0, x.columns}, staging, 0);
      const float* source = is_float ? static_cast<const float*>(x.address(row, 0)) : staging;
      float* target = is_float ? static_cast<float*>(y.address(row, 0)) : staging;
      if (channels_last) {
        cpu.kernels.store.finish({.results = {const_cast<float*>(source), 1, channels, 0},
                                  .function = Function::kIdentity,
                                  .y = target,
                                  .y_stride = 0,
                                  .affine = affine});
      } else {
        const float scale = affine.scales[row % channels];
        const float shift = affine.shifts[row % channels];
        for (int64_t pixel = 0; pixel < x.columns; ++pixel)
          target[pixel] = source[pixel] * scale + shift;
      }
      if (!is_float) write_floats(staging, 0, {row, row + 1}, {0, x.columns}, y);
    }
  });
}

}  // namespace fakelowp
