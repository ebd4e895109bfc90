// Arguments of the kernel that pools rows of a table.
#pragma once

#include <cstdint>
#include <span>

#include "base/index.h"
#include "format/table.h"

namespace fakelowp {

enum class Pooling : uint8_t { kSum, kMean, kMax };

// One bag.
struct BagArgs {
  const Table* table;
  std::span<const int64_t> indices;  // of all bags, so that the next ones' rows can be fetched
  const float* weights;              // one for each index, or null
  int64_t padding;                   // the index to skip, or -1
  Pooling pooling;
  int64_t ahead;  // by how many entries a row is fetched early
  Range entries;  // of `indices`
  float* y;
};

}  // namespace fakelowp
