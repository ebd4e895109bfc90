#pragma once

#include <span>

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "format/table.h"

namespace fakelowp {

// The caller has checked the indices and the offsets.
struct BagsCall {
  std::span<const int64_t> indices;
  std::span<const int64_t> offsets;  // where each bag starts, and where the last one ends
  const float* weights = nullptr;    // one for each index
  int64_t padding = -1;              // the index to skip
  Pooling pooling = Pooling::kSum;
  Output y;
};

void pool_bags(const Cpu& cpu, const Table& table, const BagsCall& call);

}  // namespace fakelowp
