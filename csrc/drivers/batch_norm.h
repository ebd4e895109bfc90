// Batch normalization with stored statistics, by itself or in a convolution's epilogue.
#pragma once

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "runtime/scratch.h"

namespace fakelowp {

// Each is one row, with an entry for each channel.
struct BatchNorm {
  Input mean;
  Input variance;
  Input weight;  // or none
  Input bias;    // or none
  float epsilon;
};

// It is valid while `scratch` lives.
Affine affine_of(const BatchNorm& norm, Scratch& scratch);

// x is contiguous, with a row for each pixel if channels come last, and otherwise for each channel
// of each image.
void apply_affine(const Cpu& cpu, Affine affine, int64_t channels, bool channels_last,
                  const Input& x, const Output& y);

}  // namespace fakelowp
