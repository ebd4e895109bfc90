#pragma once

#include <cstddef>
#include <cstdint>

namespace fakelowp {

// Uninitialized, 64-byte-aligned buffers, valid while this object lives. The memory stays with the
// thread, so a call that has run before allocates nothing. Scopes may nest.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <typename T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  struct Pool;
  void* take_bytes(size_t bytes);

  Pool& pool_;
  size_t first_;
};

}  // namespace fakelowp
