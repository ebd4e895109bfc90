// Lends torch's threads to the core.
#pragma once

#include "drivers/cpu.h"
#include "runtime/threads.h"

namespace fakelowp::ops {

Threads torch_threads();

inline Cpu current_cpu() { return {active_kernel_set(), torch_threads()}; }

}  // namespace fakelowp::ops
