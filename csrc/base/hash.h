#pragma once

#include <bit>
#include <cstdint>

namespace fakelowp {

// One step of a hash. It can be undone, so a change to any one word always shows.
// Stored checksums are made of these steps, so it must never change.
inline uint64_t absorb(uint64_t state, uint64_t word) {
  return std::rotl((state ^ word) * 0x9E3779B97F4A7C15U, 29);
}

}  // namespace fakelowp
