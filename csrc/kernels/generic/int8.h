// Dense int8 products, with one scale for each row of x.
//
// A vector of weights holds one quad for each of kLanes outputs (see format/int8.h). The same quad
// of a row of x is copied into every lane, and one `dot_bytes` adds four products to each output:
//
//     x, broadcast   | x0  x1  x2  x3  | x0  x1  x2  x3  | ...
//     weights        | 0.0 0.1 0.2 0.3 | 1.0 1.1 1.2 1.3 | ...      n.k is w[n][k]
//     sums           |    output 0     |    output 1     | ...
//
// A tile does that for several rows and panels, so that each load serves several multiplies.
#pragma once

#include <cstdint>

#include "format/int8.h"
#include "kernels/generic/sweep.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"
#include "kernels/tuning.h"

FLP_BEGIN_SET_CODE

constexpr int64_t kQuadBytes = kPanelWidth * kQuad;

// Far enough ahead to cover a read from memory. Panels are contiguous, so this runs into the next.
constexpr int64_t kInt8PrefetchBytes = 8192;

// The operands of one tile. Offsets count from the quad that `advance` has reached.
template <int kRows, int kPanels>
struct Int8Operands {
  FLP_INLINE Int8Operands(const Int8Args& args, int64_t row, int64_t panel)
      : panel_bytes(args.bands * kBandQuads * kQuadBytes),
        target(args.sums.row(row) + panel * kPanelWidth) {
    FLP_UNROLL for (int r = 0; r < kRows; ++r) x[r] = args.x + (row + r) * args.x_stride;
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
      weights[p] = args.weights + (panel + p) * panel_bytes;
    }
  }

  FLP_INLINE void advance(int64_t quads) {
    FLP_UNROLL for (int r = 0; r < kRows; ++r) hide(x[r] += quads * kQuad);
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) hide(weights[p] += quads * kQuadBytes);
  }

  FLP_INLINE U32 x_at(int row, int64_t offset) const { return splat_at(x[row] + offset); }
  FLP_INLINE U32 weights_at(int panel, int64_t quad, int vector) const {
    return load<U32>(weights[panel] + quad * kQuadBytes + vector * kVectorBytes);
  }

  FLP_INLINE void prefetch_quad(int64_t quad) const {
    const int64_t ahead = kPanels == 1 ? kInt8PrefetchBytes : kPanels * panel_bytes;
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
      prefetch<Into::kL2>(weights[p], quad * kQuadBytes + ahead);
    }
  }

  const uint8_t* x[kRows];
  const uint8_t* weights[kPanels];
  int64_t panel_bytes;
  uint32_t* target;
};

// Adds one quad of bytes onto a panel of `sums`.
template <int kRows, int kPanels>
FLP_INLINE void add_byte_quad(const Int8Operands<kRows, kPanels>& tile, int p, int64_t quad,
                              Accumulators<U32, kRows, kPanels>& sums) {
  ByteWeights w[kPanelVectors];
  FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    w[v] = prepare_bytes(tile.weights_at(p, quad, v));
  }
  FLP_UNROLL for (int r = 0; r < kRows; ++r) {
    const U32 x = tile.x_at(r, quad * kQuad);
    FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums.at[r][p][v] = dot_bytes(sums.at[r][p][v], x, w[v]);
    }
  }
}

// Likewise for a quad of int16 inputs: first the even weights, then the odd ones.
template <int kRows, int kPanels>
FLP_INLINE void add_word_quad(const Int8Operands<kRows, kPanels>& tile, int p, int64_t quad,
                              Accumulators<U32, kRows, kPanels>& sums) {
  FLP_UNROLL for (int odd = 0; odd < 2; ++odd) {
    U32 w[kPanelVectors];
    FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const U32 quads = tile.weights_at(p, quad, v);
      w[v] = as<U32>(odd == 1 ? odd_bytes(quads) : even_bytes(quads));
    }
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      const U32 x = tile.x_at(r, (2 * quad + odd) * 4);
      FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums.at[r][p][v] = dot_words(sums.at[r][p][v], x, w[v]);
      }
    }
  }
}

// For a row of uint8_t or int16_t.
template <typename Level, TileShape kTile>
struct QuadKernel {
  static constexpr TileShape kShape = kTile;
  static constexpr bool kWidens = true;

  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const Int8Args& args, int64_t row, int64_t panel) {
    const Int8Operands<kRows, kPanels> tile(args, row, panel);
    Accumulators<U32, kRows, kPanels> sums;
    for (int64_t quad = args.k.begin / kQuad; quad < args.k.end / kQuad; ++quad) {
      tile.prefetch_quad(quad);
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
        if constexpr (sizeof(Level) == 1) {
          add_byte_quad(tile, p, quad, sums);
        } else {
          add_word_quad(tile, p, quad, sums);
        }
      }
    }
    sums.move_to(tile.target, args.sums.stride);
  }
};

template <typename Kernel>
void multiply_int8(const Int8Args& args) {
  sweep<Kernel>(args, args.sums.rows, args.sums.columns);
}

FLP_END_SET_CODE
