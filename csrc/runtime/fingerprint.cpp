#include "runtime/fingerprint.h"

#include <algorithm>
#include <vector>

#include "base/hash.h"
#include "base/index.h"
#include "base/unaligned.h"
#include "runtime/partition.h"

namespace fakelowp {
namespace {

constexpr int64_t kBlockBytes = int64_t{1} << 18;

uint64_t fingerprint_block(std::span<const uint8_t> bytes) {
  constexpr int kChains = 8;  // since each step waits for the one before it
  uint64_t states[kChains] = {};
  size_t done = 0;
  for (; done + sizeof states <= bytes.size(); done += sizeof states) {
    __builtin_prefetch(&bytes[std::min(done + 2048, bytes.size() - 1)]);
    for (size_t i = 0; i < kChains; ++i) {
      states[i] = absorb(states[i], read<uint64_t>(&bytes[done + i * sizeof(uint64_t)]));
    }
  }
  uint64_t result = 0;
  for (const uint64_t state : states) result = absorb(result, state);
  for (const uint8_t byte : bytes.subspan(done)) result = absorb(result, byte);
  return result;
}

}  // namespace

uint64_t fingerprint(const Threads& threads, std::span<const uint8_t> bytes) {
  std::vector<uint64_t> blocks(ceil_div(std::ssize(bytes), kBlockBytes));
  run_ranges(threads, std::ssize(blocks), 1, static_cast<double>(kBlockBytes) / 4, [&](Range part) {
    for (int64_t i = part.begin; i < part.end; ++i) {
      const auto rest = bytes.subspan(i * kBlockBytes);
      blocks[i] = fingerprint_block(rest.first(std::min<int64_t>(std::ssize(rest), kBlockBytes)));
    }
  });
  uint64_t result = bytes.size();
  for (const uint64_t block : blocks) result = absorb(result, block);
  return result;
}

}  // namespace fakelowp
