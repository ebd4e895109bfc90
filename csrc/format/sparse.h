// Block-sparse int8 weights: block-CSR, in one of two orders.
//
// Both cut the outputs into slices and store a slice as steps, with one quad per output in each.
//
// Sliced (1x4 blocks). A slice is 16 outputs and a step holds one block of each, with its own
// index. The outputs of a window are sorted by their number of blocks first, so little padding is
// needed.
//
// Shared (any other block). A slice is one row of blocks. Its outputs share one list of indices,
// and the inputs that those cover are cut into quads as if they were adjacent.
#pragma once

#include <optional>

#include "format/quantized.h"

namespace fakelowp {

constexpr int64_t kSliceWidth = 16;
constexpr int64_t kWindowWidth = 128;

struct SparseFields {
  uint32_t block_outputs;
  uint32_t block_inputs;
  uint32_t largest_row_norm;
  uint8_t asymmetric;
  uint8_t index_bits;
  std::array<uint8_t, 2> padding;
  int64_t kept_blocks;
  int64_t stored_blocks;  // with padding
};

struct SparseWeight {
  SparseWeight(const Header& header, Packed packed);

  bool is_sliced() const { return fields.block_outputs == 1 && fields.block_inputs == kQuad; }
  int64_t slice_width() const { return is_sliced() ? kSliceWidth : fields.block_outputs; }
  // A slice's blocks, checked against the sections.
  Range blocks_of(int64_t slice) const {
    const Range blocks{slice_starts[slice], slice_starts[slice + 1]};
    check_field(0 <= blocks.begin && blocks.begin <= blocks.end &&
                    blocks.end <= fields.stored_blocks &&
                    (blocks.size() & (block_multiple - 1)) == 0,
                "row pointer");
    return blocks;
  }
  int64_t steps_in(Range blocks) const {
    return is_sliced() ? blocks.size() / kSliceWidth : blocks.size() * fields.block_inputs / kQuad;
  }
  int64_t index(int64_t block) const;
  // The output in a slice's lane. It may lie past the last one.
  int64_t output_at(int64_t slice, int64_t lane) const;

  Properties describe() const;
  QuantizedWeight unpack_quantized() const;

  SparseFields fields;
  int64_t outputs;
  int64_t inputs;
  int64_t block_size;
  int64_t block_multiple;  // a slice's blocks make whole steps, and an even number when shared
  int64_t slices;
  OutputTables tables;
  UnalignedArray<int64_t> slice_starts;
  UnalignedArray<uint8_t> order;  // sliced only: each lane's output, within its window
  UnalignedArray<uint8_t> indices;
  UnalignedArray<int8_t> values;
  int64_t size;
};

struct SparsePackOptions {
  int64_t block_outputs = 1;
  int64_t block_inputs = kQuad;
  std::optional<int64_t> index_bits = std::nullopt;
};

SparseWeight open_sparse(Packed packed);

void pack_sparse(const WeightSource& source, const SparsePackOptions& options,
                 const Allocator& allocator);

}  // namespace fakelowp
