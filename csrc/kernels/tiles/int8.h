// Dense int8 products. A vector of weights holds one quad for each of kLanes outputs.
#pragma once

namespace fakelowp {
namespace {

constexpr int64_t kQuadBytes = kPanelWidth * kQuad;

// The operands of one tile, and its sums.
template <int kRows, int kPanels>
struct Int8Tile {
  FLP_INLINE Int8Tile(const Int8Block& block, int64_t row, int64_t panel)
      : x_stride(block.x_stride),
        panel_bytes(block.bands * kBandQuads * kQuadBytes),
        x(block.x + row * x_stride),
        weights(block.weights + panel * panel_bytes),
        target(block.sums.row(row) + panel * kPanelWidth) {}

  FLP_INLINE U32 x_at(int row, int64_t offset) const {
    return splat_at(x + row * x_stride + offset);
  }
  FLP_INLINE U32 weights_at(int panel, int64_t quad, int vector) const {
    return load<U32>(weights + panel * panel_bytes + quad * kQuadBytes + vector * kVectorBytes);
  }

  int64_t x_stride;
  int64_t panel_bytes;
  const uint8_t* x;
  const uint8_t* weights;
  uint32_t* target;
};

// Adds one quad of bytes onto a panel of `sums`.
template <int kRows, int kPanels>
FLP_INLINE void add_byte_quad(const Int8Tile<kRows, kPanels>& tile, int p, int64_t quad,
                              Accumulators<U32, kRows, kPanels>& sums) {
  ByteWeights w[kPanelVectors];
  FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] =
      prepare_bytes(tile.weights_at(p, quad, v));
  FLP_UNROLL for (int r = 0; r < kRows; ++r) {
    const U32 x = tile.x_at(r, quad * kQuad);
    FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums.at[r][p][v] = dot_bytes(sums.at[r][p][v], x, w[v]);
    }
  }
}

struct ByteKernel {
  static constexpr TileShape kShape = kByteShape;

  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const Int8Block& block, int64_t row, int64_t panel) {
    const Int8Tile<kRows, kPanels> tile(block, row, panel);
    Accumulators<U32, kRows, kPanels> sums;
    for (int64_t quad = block.k.begin / kQuad; quad < block.k.end / kQuad; ++quad) {
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) add_byte_quad(tile, p, quad, sums);
    }
    sums.move_to(tile.target, block.sums.stride);
  }
};

struct WordKernel {
  static constexpr TileShape kShape = kWordShape;

  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const Int8Block& block, int64_t row, int64_t panel) {
    const Int8Tile<kRows, kPanels> tile(block, row, panel);
    Accumulators<U32, kRows, kPanels> sums;
    for (int64_t quad = block.k.begin / kQuad; quad < block.k.end / kQuad; ++quad) {
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
        FLP_UNROLL for (int odd = 0; odd < 2; ++odd) {
          U32 w[kPanelVectors];
          FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const auto pairs = as<U16>(tile.weights_at(p, quad, v));
            w[v] = as<U32>(as<I16>(odd == 1 ? pairs : pairs << 8) >> 8);
          }
          FLP_UNROLL for (int r = 0; r < kRows; ++r) {
            const U32 x = tile.x_at(r, (2 * quad + odd) * 4);
            FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
              sums.at[r][p][v] = dot_words(sums.at[r][p][v], x, w[v]);
            }
          }
        }
      }
    }
    sums.move_to(tile.target, block.sums.stride);
  }
};

// The "group" scheme: the sum over bands of step * (levels . w) + offset * sum(w), all in integers.
struct BandKernel {
  static constexpr TileShape kShape = kBandShape;

  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const Int8Block& block, int64_t row, int64_t panel) {
    const Int8Tile<kRows, kPanels> tile(block, row, panel);
    const Range bands{block.k.begin / kBandDepth, block.k.end / kBandDepth};
    const BandRow layout{block.bands};
    Accumulators<U32, kRows, kPanels> sums;
    add_offsets(block, tile, panel, bands, sums);
    const uint8_t* pairings = block.pairings + panel * block.bands;
    for (int64_t band = bands.begin; band < bands.end; ++band) {
      const int64_t step = layout.steps() + 4 * band;
      if constexpr (kSumsPairsInInt16) {
        FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
          add_band_in_int16(tile, p, band * kBandQuads, step, pairings[p * layout.bands + band],
                            sums);
        }
      } else {
        add_band(tile, band * kBandQuads, step, sums);
      }
    }
    sums.move_to(tile.target, block.sums.stride);
  }

  // A small product of its own, two bands at a time. A missing last band has sums of zero.
  template <int kRows, int kPanels>
  FLP_INLINE static void add_offsets(const Int8Block& block, const Int8Tile<kRows, kPanels>& tile,
                                     int64_t panel, Range bands,
                                     Accumulators<U32, kRows, kPanels>& sums) {
    const int64_t panel_bytes = ceil_div(block.bands, 2) * kQuadBytes;
    const int64_t offsets = BandRow{block.bands}.offsets();
    const uint8_t* band_sums = block.band_sums + panel * panel_bytes;
    for (int64_t pair = bands.begin / 2; 2 * pair < bands.end; ++pair) {
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        const U32 offset = tile.x_at(r, offsets + 4 * pair);
        FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
          FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const auto w =
                load<U32>(band_sums + p * panel_bytes + pair * kQuadBytes + v * kVectorBytes);
            sums.at[r][p][v] = dot_words(sums.at[r][p][v], offset, w);
          }
        }
      }
    }
  }

  // Levels stop at 127, so they are the same bytes signed or unsigned, in any ByteEncoding.
  template <int kRows, int kPanels>
  FLP_INLINE static void add_band(const Int8Tile<kRows, kPanels>& tile, int64_t first, int64_t step,
                                  Accumulators<U32, kRows, kPanels>& sums) {
    Accumulators<U32, kRows, kPanels> band;
    FLP_UNROLL for (int quad = 0; quad < kBandQuads; ++quad) {
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) add_byte_quad(tile, p, first + quad, band);
    }
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
        FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums.at[r][p][v] += band.at[r][p][v] * tile.x_at(r, step);
        }
      }
    }
  }

  // Without a dot-product instruction, int16 pair sums must be widened by a multiply, which
  // applies the step for free. Where the packer found a pairing, two quads share that multiply.
  template <int kRows, int kPanels>
  FLP_INLINE static void add_band_in_int16(const Int8Tile<kRows, kPanels>& tile, int p,
                                           int64_t first, int64_t step, int64_t pairing,
                                           Accumulators<U32, kRows, kPanels>& sums) {
    if (pairing != 0) [[likely]] {
      FLP_UNROLL for (int quad = 0; quad < kBandQuads / 2; ++quad) {
        add_quads<true>(tile, p, first + quad, first + partner_quad(quad, pairing), step, sums);
      }
    } else {
      for (int quad = 0; quad < kBandQuads; ++quad) {
        add_quads<false>(tile, p, first + quad, first + quad, step, sums);
      }
    }
  }

  template <bool kPaired, int kRows, int kPanels>
  FLP_INLINE static void add_quads(const Int8Tile<kRows, kPanels>& tile, int p, int64_t quad,
                                   int64_t partner, int64_t step,
                                   Accumulators<U32, kRows, kPanels>& sums) {
    forget_loads();
    U32 w[2][kPanelVectors];
    FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      w[0][v] = tile.weights_at(p, quad, v);
      w[1][v] = tile.weights_at(p, partner, v);
    }
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      U16 pairs[kPanelVectors];
      FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        pairs[v] = multiply_pairs(tile.x_at(r, quad * kQuad), w[0][v]);
        if (kPaired) pairs[v] += multiply_pairs(tile.x_at(r, partner * kQuad), w[1][v]);
        pin(pairs[v]);
      }
      FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums.at[r][p][v] = dot_words(sums.at[r][p][v], as<U32>(pairs[v]), tile.x_at(r, step));
      }
    }
  }

  // Broadcasting a step again is cheaper than the spill that keeping it would cause.
  FLP_INLINE static void forget_loads() { asm volatile("" ::: "memory"); }
};

template <typename Kernel>
void multiply_int8(const Int8Block& block) {
  sweep<Kernel>(block, block.sums.rows, block.sums.columns);
}

}  // namespace
}  // namespace fakelowp
