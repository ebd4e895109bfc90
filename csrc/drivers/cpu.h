#pragma once

#include "kernels/kernel_set.h"
#include "runtime/partition.h"
#include "runtime/threads.h"

namespace fakelowp {

// What a driver may use of the processor.
struct Cpu {
  const KernelSet& kernels;
  Threads threads;
  // How fast one core gets its int8 weights. It decides only how a call is shared among threads.
  double weights_per_cycle = 32;
  // The order in which to read a weight. It is a hint, which only the rotated driver follows.
  ColumnOrder order = ColumnOrder::kAny;
};

}  // namespace fakelowp
