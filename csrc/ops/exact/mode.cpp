#include "ops/exact/mode.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <c10/core/GradMode.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/float_environment.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops::exact {
namespace {

// What torch's own operators need around them in the mode.
struct Environment {
  ForkSafeAten fork_safe;
  IeeeArithmetic ieee;
};

thread_local std::optional<Environment> environment;
// A scope remembers the count of notes at its start. So scopes can nest, and nothing has to be
// cleared.
thread_local int64_t notes = 0;
thread_local std::map<std::string, int64_t> last_notes;  // by operator

void (*wrap_saving_hooks)() = nullptr;

}  // namespace

bool& attends_in_integers() {
  thread_local bool in_integers = false;
  return in_integers;
}

void note_inexact(std::string_view name) {
  if (name.starts_with("aten::")) name.remove_prefix(name.rfind(':') + 1);
  if (name.ends_with('_')) name.remove_suffix(1);  // in place
  last_notes[std::string(name)] = ++notes;
}

void carry_mode_to_backward() {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
  const bool has_hooks = !hooks.stack.empty() && !hooks.is_tracing;
  if (has_hooks && c10::GradMode::is_enabled() && wrap_saving_hooks != nullptr) wrap_saving_hooks();
}

// Python calls these through ctypes. They cannot be operators, since the dispatcher restores a
// thread's keys after an operator under any Python mode, and every tracer would record them.
#pragma GCC visibility push(default)
extern "C" {

bool fakelowp_is_exact() { return c10::impl::tls_is_dispatch_key_included(kKey); }

void fakelowp_set_exact(bool is_on) {
  c10::impl::tls_set_dispatch_key_included(kKey, is_on);
  if (!is_on) {
    environment.reset();
  } else if (!environment) {
    environment.emplace();
  }
}

bool fakelowp_attends_in_integers() { return attends_in_integers(); }
void fakelowp_attend_in_integers(bool is_on) { attends_in_integers() = is_on; }

void fakelowp_on_saving_hooks(void (*wrap)()) { wrap_saving_hooks = wrap; }

// Whether nothing but our mode would see or change this thread's operators: no tracer, no autocast,
// no transform of torch.func and no mode in Python.
bool fakelowp_is_unobserved() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return (keys.included_ - c10::default_included_set).remove(kKey).empty() &&
         keys.excluded_.has(c10::DispatchKey::AutocastCPU) && !keys.excluded_.has(kKey) &&
         !at::impl::torch_function_mode_enabled();
}

int64_t fakelowp_count_notes() { return notes; }

// The operators that this thread has noted since that count, with a space after each.
const char* fakelowp_inexact_since(int64_t count) {
  thread_local std::string names;
  names.clear();
  for (const auto& [name, last] : last_notes) {
    if (last > count) names.append(name).append(" ");
  }
  return names.c_str();
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fakelowp::ops::exact
