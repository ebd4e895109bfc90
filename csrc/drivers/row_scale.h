// From the extent of a row of x to the way in which it is rounded. docs/numerics.md has the rules.
#pragma once

#include "drivers/integer_call.h"
#include "kernels/integer_arguments.h"

namespace fakelowp {

// The power of two at or below a row's largest magnitude, and its inverse. Both are normal numbers.
struct Magnitude {
  float value;
  float inverse;
};

Magnitude magnitude_of(RowExtent extent);

// A row that is not finite has a magnitude of NaN, which then reaches all its results.
struct RowScale {
  RowQuantizer quantizer;
  float scale;
  float magnitude;
};

RowScale scale_for(RowExtent extent, Activations activations);

// For a row that was divided by `unrotated`, and then rotated to this extent.
RowScale rotated_scale_for(RowExtent extent, Magnitude unrotated);

}  // namespace fakelowp
