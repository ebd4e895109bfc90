// Rotated int8 weights: the panels of format/int8.h, and the factors that go with the rotation.
#pragma once

#include "base/matrix.h"
#include "format/header.h"
#include "format/output_tables.h"
#include "runtime/threads.h"

namespace fakelowp {

struct RotatedFields {
  uint32_t largest_row_norm;
  uint32_t largest_octet_square;
  std::array<uint8_t, 24> reserved;  // zeros; a reader refuses anything else
};

struct RotatedWeight {
  RotatedWeight(const Header& header, Packed packed);

  int64_t panels() const { return ceil_div(outputs, kPanelWidth); }
  uint8_t* panel(int64_t index) const { return values.address(index * depth * kPanelWidth); }

  Properties describe() const;
  void unpack_row(int64_t output, float* row) const;
  void unpack(float* weight) const;

  RotatedFields fields;
  int64_t outputs;
  int64_t inputs;
  int64_t depth;  // `inputs`, padded to whole runs
  OutputTables tables;
  UnalignedArray<float> factors;
  UnalignedArray<int8_t> values;
  int64_t size;
};

RotatedWeight open_rotated(Packed packed);

// Without `factors`, it takes the weight's own.
void pack_rotated(const Threads& threads, const Input& weight, std::span<const float> factors,
                  const Allocator& allocator);

}  // namespace fakelowp
