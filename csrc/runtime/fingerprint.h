// Tells whether memory has changed, at the speed of reading it.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/threads.h"

namespace fakelowp {

// It is never stored, so it may change from one release to the next.
uint64_t fingerprint(const Threads& threads, std::span<const uint8_t> bytes);

}  // namespace fakelowp
