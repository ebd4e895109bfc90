#pragma once

#include "drivers/images.h"
#include "drivers/patches.h"

namespace fakelowp {

// Adds up each image's pixels in order, and divides by their number. y has a row for each image.
void average_pixels(const Cpu& cpu, const Images& x, const Output& y);

// The largest value in each patch, channel by channel. y has a row of channels for each patch.
void max_pool(const Cpu& cpu, const Images& x, const Patches& patches, float* y);

}  // namespace fakelowp
