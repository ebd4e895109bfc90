#pragma once

#include "kernels/kernel_set.h"
#include "runtime/threads.h"

namespace fakelowp {

// What a driver may use of the processor.
struct Cpu {
  const KernelSet& kernels;
  Threads threads;
};

}  // namespace fakelowp
