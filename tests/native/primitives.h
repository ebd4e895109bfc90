// Runs the drivers of the exact mode on a linear layer's x. They ignore the weight, and y gets
// hashes of their results, so that one NaN cannot hide the rest of a row.
#pragma once

#include "schemes.h"

namespace fakelowp::testing {

void run_elementary(const Cpu& cpu, Packed packed, const Operands& operands);
void run_softmax(const Cpu& cpu, Packed packed, const Operands& operands);
void run_sums(const Cpu& cpu, Packed packed, const Operands& operands);
void run_resampling(const Cpu& cpu, Packed packed, const Operands& operands);

}  // namespace fakelowp::testing
