// Runs the int8 tiles over a sheet. Their sums are stored as they are, or scaled on the way.
//
// `Sums` is a way to compute the tile, such as QuadSums. It has a `kShape`, a `kWidens`, and a
// `sum<kRows, kPanels>(args, place, sums)` that fills zeroed Accumulators.
#pragma once

#include <cstdint>

#include "kernels/generic/int8.h"
#include "kernels/generic/store.h"
#include "kernels/generic/sweep.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

template <typename Sums>
struct IntoSheet : Sums {
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const Int8Args& args, int64_t row, int64_t panel,
                                    int64_t spacing = 1) {
    const TilePlace place{row, panel, spacing};
    Accumulators<U32, kRows, kPanels> sums;
    Sums::template sum<kRows, kPanels>(args, place, sums);
    sums.move_to(args.sums.row(row) + panel * kPanelWidth, args.sums.stride, spacing);
  }
};

// The arithmetic of `correct` and `store_integers`, without their two passes over a sheet.
template <typename Sums>
struct IntoResults : Sums {
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const ScaledArgs& args, int64_t row, int64_t panel,
                                    int64_t spacing = 1) {
    const TilePlace place{row, panel, spacing};
    Accumulators<U32, kRows, kPanels> sums;
    Sums::template sum<kRows, kPanels>(args.product, place, sums);
    const ScaledArgs copy = args;  // which the stores to y cannot alias
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      const U32 shift = splat_at(copy.shifts + row + r);
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
        FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const int64_t n = place.panel(p) * kPanelWidth + v * kLanes;
          const U32 sum = sums.at[r][p][v] + shift * load<U32>(copy.weight_sums + 4 * n);
          const F32 product = scale_sums(to_float(as<I32>(sum)), copy.scales, row + r, n);
          store_result(copy.store, product, row + r, n);
        }
      }
    }
  }
};

// With one row, each weight is read once, and what counts is how fast it comes. So a tile takes
// its panels from far apart, and each goes on from one panel into the next as a long stream:
//
//     | 1 | 2 | 3 | 1 | 2 | 3 | 1 | 2 | 3 | 1 | 2 | 3 | 4 |
template <typename Kernel, typename Args>
void stream(const Args& args, int64_t panels) {
  constexpr int kStreams = prefers_one_stream() ? 1 : 8 / kPanelVectors;
  const int64_t spacing = panels / kStreams;
  for (int64_t panel = 0; panel < spacing; ++panel) {
    Kernel::template run<1, kStreams>(args, 0, panel, spacing);
  }
  for (int64_t panel = kStreams * spacing; panel < panels; ++panel) {
    Kernel::template run<1, 1>(args, 0, panel);
  }
}

template <typename Kernel, typename Args>
void cover(const Args& args, Sheet<uint32_t> sums) {
  if (sums.rows == 1) return stream<Kernel>(args, ceil_div(sums.columns, kPanelWidth));
  sweep<Kernel>(args, sums.rows, sums.columns);
}

template <typename Sums>
void multiply_sums(const Int8Args& args) {
  cover<IntoSheet<Sums>>(args, args.sums);
}

template <typename Sums>
void multiply_scaled(const ScaledArgs& args) {
  cover<IntoResults<Sums>>(args, args.product.sums);
}

FLP_END_SET_CODE
