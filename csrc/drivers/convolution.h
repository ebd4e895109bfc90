// A convolution under any scheme, as a linear layer whose rows are patches.
//
// A row holds all the channels under the first tap, then those under the second, and so on. Rows
// are gathered a block at a time, and each group is a range of the weight's outputs. Inside,
// channels always come last, so an image with its channels first is transposed on the way in or
// out.
#pragma once

#include "drivers/any_product.h"
#include "drivers/images.h"
#include "drivers/patches.h"

namespace fakelowp {

struct ConvolutionCall {
  Images x;
  Patches patches;
  int64_t groups = 1;
  // It has a row for each pixel of the output, whichever way y is stored.
  Epilogue epilogue;
  bool channels_last = true;  // in y
};

void convolve(const Cpu& cpu, const AnyProduct& weight, const ConvolutionCall& call);

}  // namespace fakelowp
