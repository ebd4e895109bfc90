// Keeps a parallel region open across many drivers, so that none of them has to wake a thread.
//
// The calling thread leads: it runs the drivers, and posts their tasks. The others wait for tasks.
// They spin briefly and then yield, since sleeping is slow and spinning starves a shared core. Any
// thread may take any task, so one that the system has put aside holds up no other.
#pragma once

#include <functional>
#include <optional>

#include "runtime/threads.h"

namespace fakelowp {

// Runs `lead` on this thread, while the rest of `threads` are its team. Their `parallel_for` has to
// give task 0 to its caller.
void run_with_team(const Threads& threads, const std::function<void()>& lead);

// The team that this thread leads, unless it has none or is in one of that team's tasks.
std::optional<Threads> own_team();

}  // namespace fakelowp
