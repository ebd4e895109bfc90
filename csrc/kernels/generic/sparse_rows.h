// Sparse products for one row at a time. Lanes are outputs, as in a dense product, but each lane
// fetches the quad of x that its own index names (see format/sparse.h):
//
//     indices   |   2    |   0    |   5    | ...
//     x         | quad 2 | quad 0 | quad 5 | ...
//     weights   | block  | block  | block  | ...      one step of a slice
#pragma once

#include <cstdint>

#include "format/sparse.h"
#include "kernels/generic/sparse.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

template <bool kZeroPoints>
struct SparseRowKernel {
  using Sum = SparseSum<kZeroPoints>;

  template <typename Index>
  static void run_sliced(const SparseArgs& args, int64_t row) {
    constexpr int kVectors = kSliceWidth / kLanes;
    const SparseWeight& weight = *args.weight;
    const uint8_t* x = args.x + row * args.x_stride;
    hide(x);
    const uint32_t mask = sizeof(Index) <= 2 ? ~0U : args.quad_mask;
    const UnalignedArray<Index> indices{weight.indices.bytes};
    const uint8_t* values = weight.values.bytes;
    uint32_t* target = args.sums.row(row);
    for (int64_t column = 0; column < args.sums.columns; column += kSliceWidth) {
      const Range blocks = weight.blocks_of((args.first_output + column) / kSliceWidth);
      const Range steps = args.steps.clipped_to({0, blocks.size() / kSliceWidth});
      Sum sums[kVectors];
      const int64_t end = blocks.begin + steps.end * kSliceWidth;
      for (int64_t at = blocks.begin + steps.begin * kSliceWidth; at < end; at += kSliceWidth) {
        FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
          const int64_t first = at + v * kLanes;
          sums[v].add(gather_quads(x, UnalignedArray<Index>{indices.address(first)}, mask),
                      prepare_bytes(load<U32>(values + first * kQuad)));
        }
      }
      const uint8_t* order = weight.order.address(args.first_output + column);
      FLP_UNROLL for (int v = 0; v < kVectors; ++v, order += kLanes) {
        uint32_t lanes[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          lanes[i] =
              zero_point_of<kZeroPoints>(weight, args.first_output + order[i] % kWindowWidth);
        }
        store(lanes, sums[v].total(load<U32>(lanes), splat_at(args.shifts + row), steps.size()));
        for (int i = 0; i < kLanes; ++i) target[order[i] % kWindowWidth] = lanes[i];
      }
    }
  }

  // Blocks of 8 outputs. Two steps are 16 lanes, whatever the vector's width.
  static void run_shared(const SparseArgs& args, int64_t row) {
    constexpr int kVectors = 2 * kRowKernelHeight / kLanes;
    const SparseWeight& weight = *args.weight;
    const uint8_t* x = args.x + row * args.x_stride;
    uint32_t inputs[kGatheredSteps * kQuad];
    uint8_t gathered[kGatheredSteps * kQuad];
    for (int64_t column = 0; column < args.sums.columns; column += kRowKernelHeight) {
      const int64_t output = args.first_output + column;
      const Range blocks = weight.blocks_of(output / kRowKernelHeight);
      const Range all_steps = args.steps.clipped_to({0, weight.steps_in(blocks)});
      Sum sums[kVectors];
      for (const Range steps : Pieces{all_steps, kGatheredSteps}) {
        list_inputs(args, blocks, steps, inputs);
        for (int64_t i = 0; i < steps.size() * kQuad; i += 2 * kQuad) {
          FLP_UNROLL for (int j = 0; j < 2 * kQuad; ++j) gathered[i + j] = x[inputs[i + j]];
        }
        const uint8_t* values = weight.values.address(blocks.begin * weight.block_size +
                                                      steps.begin * kRowKernelHeight * kQuad);
        for (int64_t step = 0; step < steps.size(); step += 2) {
          const U32 even = splat_at(gathered + step * kQuad);
          const U32 odd = splat_at(gathered + (step + 1) * kQuad);
          FLP_UNROLL for (int v = 0; v < kVectors; ++v, values += kVectorBytes) {
            const I32 in_even_step =
                lane_numbers() < static_cast<int>(kRowKernelHeight - v * kLanes);
            sums[v].add(in_even_step ? even : odd, prepare_bytes(load<U32>(values)));
          }
        }
      }
      uint32_t lanes[2 * kRowKernelHeight];
      for (int i = 0; i < 2 * kRowKernelHeight; ++i) {
        lanes[i] = zero_point_of<kZeroPoints>(weight, output + i % kRowKernelHeight);
      }
      FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(lanes + v * kLanes, sums[v].total(load<U32>(lanes + v * kLanes),
                                                splat_at(args.shifts + row), all_steps.size() / 2));
      }
      for (int i = 0; i < kRowKernelHeight; ++i) {
        args.sums.row(row)[column + i] = lanes[i] + lanes[i + kRowKernelHeight];
      }
    }
  }

  static void run(const SparseArgs& args, int64_t row) {
    if (!args.weight->is_sliced()) return run_shared(args, row);
    switch (args.weight->fields.index_bits) {
      case 8: return run_sliced<uint8_t>(args, row);
      case 16: return run_sliced<uint16_t>(args, row);
      default: return run_sliced<uint32_t>(args, row);
    }
  }
};

inline void sparse_rows(const SparseArgs& args) {
  for (int64_t row = 0; row < args.sums.rows; ++row) {
    if (args.weight->fields.asymmetric != 0) {
      SparseRowKernel<true>::run(args, row);
    } else {
      SparseRowKernel<false>::run(args, row);
    }
  }
}

FLP_END_SET_CODE
