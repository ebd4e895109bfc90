#include "ops/torch_threads.h"

#include <ATen/Parallel.h>
#include <pthread.h>

#include <atomic>

namespace fakelowp::ops {
namespace {

// OpenMP hangs in a child that was forked after its threads had started.
std::atomic<bool> in_forked_child = false;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(index);
  });
}

}  // namespace

Threads torch_threads() {
  const bool serial = in_forked_child || at::in_parallel_region();
  return {serial ? 1 : at::get_num_threads(), parallel_for};
}

ForkSafeAten::ForkSafeAten() {
  if (in_forked_child) threads_ = at::get_num_threads();
  if (threads_ > 1) at::set_num_threads(1);
}

ForkSafeAten::~ForkSafeAten() {
  if (threads_ > 1) at::set_num_threads(threads_);
}

}  // namespace fakelowp::ops
