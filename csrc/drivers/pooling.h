#pragma once

#include "drivers/images.h"

namespace fakelowp {

// Adds up each image's pixels in order, and divides by their number. y has a row for each image.
void average_pixels(const Cpu& cpu, const Images& x, const Output& y);

}  // namespace fakelowp
