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

#include <algorithm>
#include <cstdint>

#include "base/cpu_features.h"
#include "format/int8.h"
#include "kernels/generic/sweep.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"
#include "kernels/tuning.h"

FLP_BEGIN_SET_CODE

constexpr int64_t kQuadBytes = kPanelWidth * kQuad;

// Where a tile lies in its output block. Its panels are `spacing` apart.
struct TilePlace {
  int64_t row;
  int64_t first_panel;
  int64_t spacing = 1;

  constexpr int64_t panel(int p) const { return first_panel + p * spacing; }
};

// The operands of one tile. Offsets count from the quad that `advance` has reached.
template <int kRows, int kPanels>
struct Int8Operands {
  FLP_INLINE Int8Operands(const Int8Args& args, TilePlace place) {
    FLP_UNROLL for (int r = 0; r < kRows; ++r) x[r] = args.x + (place.row + r) * args.x_stride;
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
      weights[p] = args.weights + place.panel(p) * args.bands * kBandQuads * kQuadBytes;
    }
  }

  template <typename Level = uint8_t>
  FLP_INLINE void advance(int64_t quads) {
    FLP_UNROLL for (int r = 0; r < kRows; ++r) hide(x[r] += quads * kQuad * int64_t{sizeof(Level)});
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) hide(weights[p] += quads * kQuadBytes);
  }

  FLP_INLINE U32 x_at(int row, int64_t offset) const { return splat_at(x[row] + offset); }
  FLP_INLINE U32 weights_at(int panel, int64_t quad, int vector) const {
    return load<U32>(weights[panel] + quad * kQuadBytes + vector * kVectorBytes);
  }

  const uint8_t* x[kRows];
  const uint8_t* weights[kPanels];
};

// The bytes that may be fetched beyond this panel.
FLP_INLINE int64_t room_after(const Int8Args& args, int64_t panel) {
  return args.fetch_limit - (panel + 1) * args.bands * kBandQuads * kQuadBytes;
}

// How far ahead to fetch, to cover a read from L3, and one from memory.
constexpr int64_t kJustAhead = 2048;
constexpr int64_t kFarEnough = 8192;

// Fetches the weights that the sweep will come to next. Panels are contiguous, so that is simply
// further on. If many tiles pass over the same panels, each brings a share of the next ones into
// L2. So do two or three narrow tiles, in proportion to their rows, or memory would stand idle
// after the first. Otherwise the first tile has to fetch for itself, unless the processor does that
// better.
template <int kRows, int kPanels>
class Lookahead {
 public:
  FLP_INLINE Lookahead(const Int8Args& args, TilePlace place, TileShape full)
      : plan_(choose_plan(args, place, full)) {
    const int64_t panel_bytes = args.bands * kBandQuads * kQuadBytes;
    const int64_t room = room_after(args, place.panel(kPanels - 1));
    distance_ = std::min(args.upcoming != 0 ? args.upcoming : kPanels * panel_bytes, room);
    if (plan_ == Plan::kShared) {
      distance_ += place.row / full.rows % kSharers * kShare * kQuadBytes;
    } else if (plan_ == Plan::kByRows) {
      const int64_t first = kBandQuads * place.row / args.sums.rows;
      lines_ = kBandQuads * (place.row + kRows) / args.sums.rows - first;
      distance_ += first * args.bands * kQuadBytes;
    } else if (plan_ == Plan::kNear) {
      distance_ = kJustAhead;  // only the first tile fetches, so it overshoots by just a few lines
    } else if (args.upcoming == 0 && kPanels == 1) {
      distance_ = std::min(kFarEnough, room);
    }
  }

  FLP_INLINE void fetch_band(const Int8Operands<kRows, kPanels>& tile) {
    switch (plan_) {
      [[likely]] case Plan::kShared:
        return fetch<kShare, Into::kL2>(tile);
      case Plan::kNone: return;
      case Plan::kByRows:
        FLP_KEEP_LOOP for (int64_t line = 0; line < lines_; ++line) {
          prefetch<Into::kL2>(tile.weights[0], distance_ + line * kQuadBytes);
        }
        distance_ -= (kBandQuads - lines_) * kQuadBytes;
        return;
      case Plan::kNear: return fetch<kBandQuads, Into::kL1>(tile);
      case Plan::kFar: return fetch<kBandQuads, Into::kL2>(tile);
    }
  }

 private:
  enum class Plan : uint8_t { kNone, kShared, kByRows, kNear, kFar };

  static constexpr int kSharers = 4;
  static constexpr int kShare = kBandQuads / kSharers;

  FLP_INLINE static Plan choose_plan(const Int8Args& args, TilePlace place, TileShape full) {
    if (args.sums.rows > (kSharers - 1) * full.rows) return Plan::kShared;
    if (full.panels == 1 && args.upcoming == 0 && args.sums.rows > full.rows) return Plan::kByRows;
    if (place.row != 0) return Plan::kNone;
    if (args.upcoming != 0) return Plan::kFar;
    if (prefers_near_prefetch() && kRows > 1 && kPanels >= kMostTilePanels) return Plan::kNone;
    // Zen 4 shares its set with Zen 5, but these prefetches into L1 slow it, as they do Zen 3.
    if (prefers_near_prefetch() && !cpu_is_zen_4()) return Plan::kNear;
    return kRows > 1 ? Plan::kFar : Plan::kNone;
  }

  template <int kLines, Into kCache>
  FLP_INLINE void fetch(const Int8Operands<kRows, kPanels>& tile) const {
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
      prefetch<kCache, kLines>(tile.weights[p], distance_);
    }
  }

  Plan plan_;
  int64_t distance_;
  int64_t lines_ = 0;  // for each band, with kByRows
};

// Adds one quad of bytes onto `sums`. Either all its weights or all its x have to stay in registers
// meanwhile, and it takes whichever are fewer.
template <int kRows, int kPanels>
FLP_INLINE void add_byte_quad(const Int8Operands<kRows, kPanels>& tile, int64_t quad,
                              Accumulators<U32, kRows, kPanels>& sums) {
  constexpr int kHeld = kRows > kPanels * kPanelVectors ? kPanels : 1;
  FLP_UNROLL for (int first = 0; first < kPanels; first += kHeld) {
    ByteWeights w[kHeld][kPanelVectors];
    FLP_UNROLL for (int p = 0; p < kHeld; ++p) {
      FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        w[p][v] = prepare_bytes(tile.weights_at(first + p, quad, v));
      }
    }
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      const U32 x = tile.x_at(r, quad * kQuad);
      FLP_UNROLL for (int p = 0; p < kHeld; ++p) {
        FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums.at[r][first + p][v] = dot_bytes(sums.at[r][first + p][v], x, w[p][v]);
        }
      }
    }
  }
}

// Likewise for a panel and a quad of int16 inputs: first the even weights, then the odd ones.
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
struct QuadSums {
  static constexpr TileShape kShape = kTile;
  static constexpr bool kWidens = true;

  template <int kRows, int kPanels>
  FLP_INLINE static void sum(const Int8Args& args, TilePlace place,
                             Accumulators<U32, kRows, kPanels>& sums) {
    // A multiply has to wait for the one before it on the same accumulator. So a one-row tile keeps
    // several sets of them, and deals its quads out in turn.
    constexpr int kVectors = kRows * kPanels * kPanelVectors;
    constexpr int kChains = kRows == 1 ? std::max(8 / kVectors, 1) : 1;
    constexpr int kUnrolled = std::max(kChains, kVectors > 8 && kLanes < 16 ? 1 : 4);
    Accumulators<U32, kRows, kPanels> chains[kChains];
    Int8Operands<kRows, kPanels> tile(args, place);
    Lookahead<kRows, kPanels> lookahead(args, place, kShape);
    tile.template advance<Level>(args.k.begin / kQuad);
    for (int64_t bands = args.k.size() / kBandDepth; bands > 0; --bands) {
      lookahead.fetch_band(tile);
      FLP_KEEP_LOOP for (int64_t quad = 0; quad < kBandQuads; quad += kUnrolled) {
        FLP_UNROLL for (int i = 0; i < kUnrolled; ++i) {
          if constexpr (sizeof(Level) == 1) {
            add_byte_quad(tile, quad + i, chains[i % kChains]);
          } else {
            FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
              add_word_quad(tile, p, quad + i, chains[i % kChains]);
            }
          }
        }
      }
      tile.template advance<Level>(kBandQuads);
    }
    FLP_UNROLL for (int chain = 0; chain < kChains; ++chain) sums.add(chains[chain]);
  }
};

FLP_END_SET_CODE
