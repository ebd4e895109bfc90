// What the int8 and sparse formats share: tables with one entry for each output.
#pragma once

#include <cstdint>
#include <span>

#include "base/unaligned.h"
#include "format/header.h"
#include "quant/weights.h"

namespace fakelowp {

// Kernels multiply this many consecutive k, a quad, into one 32-bit lane.
constexpr int64_t kQuad = 4;

// Each table has a panel of slack, so that kernels load whole vectors at any output.
struct OutputTables {
  OutputTables() = default;
  OutputTables(Sections& sections, int64_t outputs, bool asymmetric);

  OutputTables from(int64_t output) const;
  void store_scales(const QuantizedWeight& weight) const;
  void load_scales(QuantizedWeight& weight) const;
  // Counts `values` towards an output's sums.
  void add_to_sums(int64_t output, std::span<const int8_t> values) const;

  UnalignedArray<float> scales;
  UnalignedArray<int32_t> sums;           // of the stored values, for the input's zero point
  UnalignedArray<int32_t> negative_sums;  // of the negative ones; see ByteEncoding
  UnalignedArray<int32_t> zero_points;    // null when all are 0
};

}  // namespace fakelowp
