// What becomes of a tile of integer sums: it is stored as it is, or scaled on the way.
//
// `Sums` is a way to compute the tile, such as QuadSums. It has a `kShape`, a `kWidensFrom`, and a
// `sum<kRows, kPanels>(args, row, panel)` that returns Accumulators.
#pragma once

#include <cstdint>

#include "kernels/generic/store.h"
#include "kernels/generic/sweep.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

template <typename Sums>
struct IntoSheet : Sums {
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const Int8Args& args, int64_t row, int64_t panel) {
    Sums::template sum<kRows, kPanels>(args, row, panel)
        .move_to(args.sums.row(row) + panel * kPanelWidth, args.sums.stride);
  }
};

// The arithmetic of `correct` and `store_integers`, without their two passes over a sheet.
template <typename Sums>
struct IntoResults : Sums {
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const ScaledArgs& args, int64_t row, int64_t panel) {
    const auto sums = Sums::template sum<kRows, kPanels>(args.product, row, panel);
    const ScaledArgs copy = args;  // which the stores to y cannot alias
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      const U32 shift = splat_at(copy.shifts + row + r);
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
        FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const int64_t n = (panel + p) * kPanelWidth + v * kLanes;
          const U32 sum = sums.at[r][p][v] + shift * load<U32>(copy.weight_sums + 4 * n);
          const F32 product = scale_sums(to_float(as<I32>(sum)), copy.scales, row + r, n);
          store_result(copy.store, product, row + r, n);
        }
      }
    }
  }
};

template <typename Kernel>
void multiply_int8(const Int8Args& args) {
  sweep<Kernel>(args, args.sums.rows, args.sums.columns);
}

template <typename Sums>
void multiply_scaled(const ScaledArgs& args) {
  sweep<IntoResults<Sums>>(args, args.product.sums.rows, args.product.sums.columns);
}

FLP_END_SET_CODE
