#include "runtime/team.h"

#include <atomic>
#include <exception>
#include <thread>
#include <utility>

namespace fakelowp {
namespace {

constexpr int kSpinsBeforeYielding = 1000;
// Nobody has to be woken, so this is mostly the moving of results between caches.
constexpr double kPostingCycles = 4000;

template <typename Condition>
void wait_until(const Condition& is_met) {
  for (int spins = 0; !is_met(); spins += static_cast<int>(spins < kSpinsBeforeYielding)) {
    if (spins == kSpinsBeforeYielding) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

class Team {
 public:
  explicit Team(int64_t size) : size_(size) {}

  int64_t size() const { return size_; }

  void run(int64_t tasks, const std::function<void(int64_t)>& task) {
    task_ = &task;
    unfinished_.store(tasks, std::memory_order_relaxed);
    untaken_.store(tasks - 1, std::memory_order_release);
    run_one(0);
    take_tasks();
    wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
    if (has_failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void serve() {
    while (untaken_.load(std::memory_order_relaxed) != kDismissed) {
      take_tasks();
      wait_until([&] { return untaken_.load(std::memory_order_relaxed) != 0; });
    }
  }

  void dismiss() { untaken_.store(kDismissed, std::memory_order_relaxed); }

 private:
  static constexpr int64_t kDismissed = -1;

  // A thread reads `task_` only once it has taken a task, for which the leader is then waiting.
  void take_tasks() {
    for (int64_t index = untaken_.load(std::memory_order_relaxed); index > 0;) {
      if (!untaken_.compare_exchange_weak(index, index - 1, std::memory_order_acquire)) continue;
      run_one(index);
      index = untaken_.load(std::memory_order_relaxed);
    }
  }

  void run_one(int64_t index) {
    try {
      (*task_)(index);
    } catch (...) {
      if (!has_failed_.exchange(true)) failure_ = std::current_exception();
    }
    unfinished_.fetch_sub(1, std::memory_order_release);
  }

  // The two counts are a cache line apart, since the team spins on one and its leader on the other.
  alignas(64) std::atomic<int64_t> untaken_ = 0;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t size_;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

thread_local Team* led_team = nullptr;

class Leading {
 public:
  explicit Leading(Team* team) : before_(std::exchange(led_team, team)) {}
  ~Leading() { led_team = before_; }
  Leading(const Leading&) = delete;
  Leading& operator=(const Leading&) = delete;

 private:
  Team* before_;
};

void post(int64_t tasks, const std::function<void(int64_t)>& task) {
  Team& team = *led_team;
  const Leading none(nullptr);
  if (tasks > 0) team.run(tasks, task);
}

}  // namespace

void run_with_team(const Threads& threads, const std::function<void()>& lead) {
  if (threads.count == 1 || led_team != nullptr) return lead();
  Team team(threads.count);
  std::exception_ptr failure;
  threads.parallel_for(threads.count, [&](int64_t index) {
    if (index > 0) return team.serve();
    try {
      const Leading leading(&team);
      lead();
    } catch (...) {
      failure = std::current_exception();
    }
    team.dismiss();
  });
  if (failure) std::rethrow_exception(failure);
}

std::optional<Threads> own_team() {
  if (led_team == nullptr) return std::nullopt;
  return Threads{led_team->size(), post, kPostingCycles};
}

}  // namespace fakelowp
