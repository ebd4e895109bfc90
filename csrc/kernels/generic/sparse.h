// What the two sparse kernels share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/sparse.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

// A row of blocks with shared indices is worked through this many steps at a time.
constexpr int64_t kGatheredSteps = 64;

// The sum of x * w over some quads, less the weight's zero point times the sum of x.
template <bool kZeroPoints>
struct SparseSum {
  FLP_INLINE void add(U32 x, ByteWeights w) {
    products = dot_bytes(products, x, w);
    if constexpr (kZeroPoints) inputs = dot_bytes(inputs, x, prepare_bytes(splat(0x01010101U)));
  }
  FLP_INLINE U32 total(U32 zero_points, U32 shifts, int64_t quads) const {
    if constexpr (!kZeroPoints) return products;
    return products - zero_points * (inputs + shifts * static_cast<uint32_t>(quads * kQuad));
  }

  U32 products = {};
  U32 inputs = {};
};

template <bool kZeroPoints>
FLP_INLINE uint32_t zero_point_of(const SparseWeight& weight, int64_t output) {
  // Only a lane of padding, or a damaged order, names an output past the last.
  return kZeroPoints ? weight.tables.zero_points[std::min(output, weight.outputs)] : 0;
}

template <typename Index>
FLP_INLINE void list_inputs_as(const SparseArgs& args, Range blocks, Range steps,
                               uint32_t* inputs) {
  const UnalignedArray<Index> indices{args.weight->indices.address(blocks.begin * sizeof(Index))};
  const uint32_t width = args.weight->fields.block_inputs;
  const uint32_t mask = args.quad_mask * kQuad + kQuad - 1;
  const int64_t first = steps.begin * kQuad;
  const int64_t count = steps.size() * kQuad;
  if (width == 1) {
    for (int64_t i = 0; i < count; ++i) inputs[i] = indices[first + i] & mask;
    return;
  }
  int64_t at = first / width;
  uint32_t within = first % width;
  for (int64_t i = 0; i < count; ++i) {
    inputs[i] = (indices[at] * width + within) & mask;
    if (++within == width) {
      within = 0;
      ++at;
    }
  }
}

// The k of each value in some steps of a row of blocks with shared indices.
inline void list_inputs(const SparseArgs& args, Range blocks, Range steps, uint32_t* inputs) {
  switch (args.weight->fields.index_bits) {
    case 8: return list_inputs_as<uint8_t>(args, blocks, steps, inputs);
    case 16: return list_inputs_as<uint16_t>(args, blocks, steps, inputs);
    default: return list_inputs_as<uint32_t>(args, blocks, steps, inputs);
  }
}

FLP_END_SET_CODE
