#include "ops/torch_threads.h"

#include <ATen/Parallel.h>
#include <pthread.h>

#include <atomic>
#include <exception>

#include "runtime/team.h"

#if AT_PARALLEL_OPENMP
// at::parallel_for is a pragma in a header, so it would bring in the compiler's OpenMP runtime.
// Next to torch's, that one would start threads of its own and ignore torch.set_num_threads. These
// entry points are in the runtimes of GNU, LLVM and Intel alike, and the loader finds them in
// torch's.
extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming)
void GOMP_parallel(void (*run)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_num_threads() noexcept;
int omp_get_thread_num() noexcept;
}
#endif

namespace fakelowp::ops {
namespace {

// OpenMP hangs in a child that was forked after its threads had started.
std::atomic<bool> in_forked_child = false;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

#if AT_PARALLEL_OPENMP
struct Team {
  static void run_share(void* argument) {
    Team& team = *static_cast<Team*>(argument);
    try {
      for (int64_t index = omp_get_thread_num(); index < team.count;
           index += omp_get_num_threads()) {
        team.task(index);
      }
    } catch (...) {
      if (!team.has_failed.exchange(true)) team.failure = std::current_exception();
    }
  }

  int64_t count;
  const std::function<void(int64_t)>& task;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure = nullptr;
};

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  // A team of another size than torch's would make the runtime stop and start threads.
  constexpr unsigned kAsManyAsTorchUses = 0;
  Team team{count, task};
  GOMP_parallel(Team::run_share, &team, kAsManyAsTorchUses, 0);
  if (team.failure) std::rethrow_exception(team.failure);
}
#else
void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(index);
  });
}
#endif

}  // namespace

Threads torch_threads() {
  if (const std::optional<Threads> team = own_team()) return *team;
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
