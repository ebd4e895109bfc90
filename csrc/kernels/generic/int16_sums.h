// FBGEMM's int16 sums. Saturation makes the order matter, so an int16 word must follow one output
// through its pairs of k. A lane of weights holds two pairs of the same output, so two vectors are
// blended into one of first pairs and one of second pairs, each covering the outputs of both:
//
//     a        | a01 a23 | ...          first pairs    | a01 b01 | ...
//     b        | b01 b23 | ...          second pairs   | a23 b23 | ...
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/index.h"
#include "kernels/generic/int8.h"
#include "kernels/generic/sweep.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"
#include "kernels/tuning.h"

FLP_BEGIN_SET_CODE

template <TileShape kTile>
struct SaturatingKernel {
  static constexpr TileShape kShape = kTile;
  static constexpr bool kWidens = true;

  template <int kRows, int kPanels>
  struct Sums {
    static constexpr int kVectors = kPanels * kPanelVectors;
    static constexpr int kBlended = (kVectors + 1) / 2;
    using Operands = Int8Operands<kRows, kPanels>;

    template <int kHalf>
    FLP_INLINE void add_pair(const Operands& tile, int64_t quad) {
      U32 w[kBlended];
      FLP_UNROLL for (int i = 0; i < kBlended; ++i) {
        const int other = std::min(2 * i + 1, kVectors - 1);
        const U32 a = tile.weights_at(2 * i / kPanelVectors, quad, 2 * i % kPanelVectors);
        const U32 b = tile.weights_at(other / kPanelVectors, quad, other % kPanelVectors);
        w[i] = kHalf == 0 ? blend_words(a, b << 16) : blend_words(a >> 16, b);
      }
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        const U32 x = tile.x_at(r, (2 * quad + kHalf) * 4);
        FLP_UNROLL for (int i = 0; i < kBlended; ++i) {
          at[r][i] = add_saturating(at[r][i], multiply_pairs(x, w[i]));
          pin(at[r][i]);
        }
      }
    }

    FLP_INLINE void spill(uint32_t* target, int64_t stride) const {
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
          uint32_t* place = target + r * stride + v * kLanes;
          const auto both = as<U32>(at[r][v / 2]);
          store(place, load<U32>(place) + as<U32>(v % 2 == 0 ? low_words(both) : high_words(both)));
        }
      }
    }

    U16 at[kRows][kBlended] = {};
  };

  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const Int8Args& args, int64_t row, int64_t panel) {
    const Int8Operands<kRows, kPanels> tile(args, {row, panel});
    uint32_t* target = args.sums.row(row) + panel * kPanelWidth;
    Accumulators<U32, kRows, kPanels>().move_to(target, args.sums.stride);
    for (const Range k : Pieces{args.k, args.spill}) {
      Sums<kRows, kPanels> sums;
      // A spill may fall in the middle of a quad.
      if (k.begin % kQuad != 0) sums.template add_pair<1>(tile, k.begin / kQuad);
      for (int64_t quad = ceil_div(k.begin, kQuad); quad < k.end / kQuad; ++quad) {
        sums.template add_pair<0>(tile, quad);
        sums.template add_pair<1>(tile, quad);
      }
      if (k.end % kQuad != 0) sums.template add_pair<0>(tile, k.end / kQuad);
      sums.spill(target, args.sums.stride);
    }
  }
};

template <TileShape kTile>
void multiply_saturating(const Int8Args& args) {
  sweep<SaturatingKernel<kTile>>(args, args.sums.rows, args.sums.columns);
}

FLP_END_SET_CODE
