#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "base/error.h"
#include "base/index.h"

namespace fakelowp::testing {

// Memory that starts or ends exactly at a page that cannot be touched.
class GuardedBuffer {
 public:
  GuardedBuffer(int64_t size, bool at_end) : size_(size) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = round_up(size + 1, page);
    mapped_ = usable + 2 * page;
    mapping_ =
        static_cast<uint8_t*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    require(
        mapping_ != MAP_FAILED && mprotect(mapping_ + page, usable, PROT_READ | PROT_WRITE) == 0,
        "cannot map ", size, " bytes");
    data_ = mapping_ + page + (at_end ? usable - size : 0);
  }
  ~GuardedBuffer() { munmap(mapping_, mapped_); }
  GuardedBuffer(const GuardedBuffer&) = delete;
  GuardedBuffer& operator=(const GuardedBuffer&) = delete;

  uint8_t* data() const { return data_; }
  int64_t size() const { return size_; }

 private:
  int64_t size_;
  int64_t mapped_;
  uint8_t* mapping_;
  uint8_t* data_;
};

}  // namespace fakelowp::testing
