// The exact mode is a dispatch key that a thread turns on, as autocast is.
//
// The dispatcher sees more than a mode in Python could: the parts of a composite such as einsum,
// and the operators of a scripted function. And an operator that needs no change, such as a view,
// falls through the key at no cost.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <string_view>

namespace fakelowp::ops::exact {

// torch reserves this key for a library outside its core, and registers nothing for it. It comes
// before autocast, the tracer and autograd.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;
constexpr c10::DispatchKeySet kBelowKey(c10::DispatchKeySet::FULL_AFTER, kKey);

// While this lives, operators run as torch has them.
struct OutsideMode {
  c10::impl::ExcludeDispatchKeyGuard guard{kKey};
};

// While this lives, the mode is on, even where an outer scope has excluded it.
class InsideMode {
 public:
  InsideMode() {
    c10::impl::tls_set_dispatch_key_included(kKey, true);
    c10::impl::tls_set_dispatch_key_excluded(kKey, false);
  }

 private:
  c10::impl::ForceDispatchKeyGuard restore_;
};

// Whether, on this thread, scaled_dot_product_attention is our integer attention in the mode.
bool& attends_in_integers();

// Adds an operator's name to those that Python will ask for.
void note_inexact(std::string_view name);

// torch.utils.checkpoint runs a function again, from a hook that unpacks a saved tensor. If such
// hooks are in use, this has Python wrap them, so that the second run is in the mode as well.
void carry_mode_to_backward();

}  // namespace fakelowp::ops::exact
