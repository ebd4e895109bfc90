// Lends torch's threads to the core.
#pragma once

#include "drivers/cpu.h"
#include "runtime/threads.h"

namespace fakelowp::ops {

Threads torch_threads();

// In a forked child, ATen would wait for ever for OpenMP threads that only the parent has. While
// this lives, ATen runs on the calling thread alone there. Anywhere else it does nothing.
class ForkSafeAten {
 public:
  ForkSafeAten();
  ~ForkSafeAten();
  ForkSafeAten(const ForkSafeAten&) = delete;
  ForkSafeAten& operator=(const ForkSafeAten&) = delete;

 private:
  int threads_ = 1;  // to restore
};

inline Cpu current_cpu() { return {active_kernel_set(), torch_threads()}; }

}  // namespace fakelowp::ops
