#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fakelowp {

// Huge pages need far fewer translations of addresses, and far fewer faults. Linux grants them, if
// it can, as the memory is first used.
inline void ask_for_huge_pages([[maybe_unused]] uint8_t* memory, [[maybe_unused]] int64_t size) {
#ifdef __linux__
  constexpr int64_t kPage = 2 << 20;
  const auto before = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory) % kPage);
  const int64_t pages = (size - before) / kPage;
  if (pages > 0) madvise(memory + before, pages * kPage, MADV_HUGEPAGE);
#endif
}

}  // namespace fakelowp
