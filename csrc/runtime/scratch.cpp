#include "runtime/scratch.h"

#include <memory>
#include <new>
#include <vector>

namespace fakelowp {
namespace {

constexpr std::align_val_t kAlignment{64};

struct Buffer {
  struct Release {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<void, Release> memory;
  size_t bytes = 0;
};

}  // namespace

struct Scratch::Pool {
  std::vector<Buffer> buffers;
  size_t used = 0;
};

Scratch::Scratch()
    : pool_([]() -> Pool& {
        thread_local Pool pool;
        return pool;
      }()),
      first_(pool_.used) {}

Scratch::~Scratch() { pool_.used = first_; }

void* Scratch::take_bytes(size_t bytes) {
  if (pool_.used == pool_.buffers.size()) pool_.buffers.emplace_back();
  Buffer& buffer = pool_.buffers[pool_.used++];
#ifdef FAKELOWP_SANITIZING
  const bool reusable = buffer.bytes == bytes;  // so that a sanitizer sees each buffer's true end
#else
  const bool reusable = buffer.bytes >= bytes;
#endif
  if (!reusable || !buffer.memory) {
    buffer = {};
    buffer.memory.reset(::operator new(bytes, kAlignment));
    buffer.bytes = bytes;
  }
  return buffer.memory.get();
}

}  // namespace fakelowp
