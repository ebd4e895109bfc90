// The threads that a call may use. The core starts none itself: its caller lends them.
#pragma once

#include <cstdint>
#include <functional>

namespace fakelowp {

struct Threads {
  int64_t count = 1;
  // Runs task(0) to task(tasks - 1), perhaps at once, and rethrows what one of them throws.
  void (*parallel_for)(int64_t tasks, const std::function<void(int64_t)>& task) = nullptr;
  // Waking and joining other threads, and moving their results between caches.
  double fork_cycles = 12000;
};

}  // namespace fakelowp
