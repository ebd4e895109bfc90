// Products with four-bit codes, which format/rotated.h lays out.
//
// A vector of codes becomes two vectors of int8 weights, by a mask, a shift and two lookups. One
// row multiplies those at once. For more rows the driver has a few panels expanded into scratch
// memory, and passes the int8 tiles over them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/cpu_features.h"
#include "kernels/generic/int8.h"
#include "kernels/generic/int8_tiles.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"
#include "quant/int4.h"

FLP_BEGIN_SET_CODE

constexpr int kBandLines = kBandQuads / 2;

class Decoder {
 public:
  FLP_INLINE Decoder() {
    FLP_UNROLL for (int i = 0; i < kLanes; ++i) table_[i] = load<uint32_t>(&kInt4Values[i % 4 * 4]);
  }

  // The weights of a line's first quad, or of its second.
  FLP_INLINE U32 quad(U32 codes, int second) const {
    return look_up(table_, codes >> 4 * second & 0x0F0F0F0FU);
  }

 private:
  U32 table_ = {};
};

inline void expand_codes(const uint8_t* codes, int64_t bytes, uint8_t* weights) {
  const Decoder decoder;
  for (int64_t line = 0; line < bytes; line += kQuadBytes) {
    FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const auto both = load<U32>(codes + line + v * kVectorBytes);
      store(weights + 2 * line + v * kVectorBytes, decoder.quad(both, 0));
      store(weights + 2 * line + kQuadBytes + v * kVectorBytes, decoder.quad(both, 1));
    }
  }
}

// The sums of one row. Where pairs are the fast way to multiply, it takes x as unsigned bytes: the
// values are too small to saturate.
struct CodeSums {
  static constexpr uint8_t kUnflip = prefers_pairs() ? byte_encoding().flip : 0;

  FLP_INLINE static U32 dot(U32 sums, U32 x, U32 weights) {
    if constexpr (prefers_pairs()) {
      const U16 pairs = multiply_pairs(x ^ kUnflip * 0x01010101U, weights);
      return dot_words(sums, as<U32>(pairs), splat(0x00010001U));
    } else {
      return dot_bytes(sums, x, prepare_bytes(weights));
    }
  }

  template <int kRows, int kPanels>
  FLP_INLINE static void sum(const Int8Args& args, TilePlace place,
                             Accumulators<U32, 1, kPanels>& sums) {
    constexpr int kChains = std::max<int>(8 / (kPanels * kPanelVectors), 1);  // see QuadSums
    const Decoder decoder;
    const bool fetches = prefers_near_prefetch() || cpu_is_intel();
    Accumulators<U32, 1, kPanels> chains[kChains];
    const uint8_t* codes[kPanels];
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
      codes[p] = args.weights + place.panel(p) * args.bands * kBandLines * kQuadBytes;
    }
    for (int64_t first = 0; first < args.bands * kBandLines; first += kBandLines) {
      FLP_UNROLL for (int i = 0; i < kBandLines; ++i) {
        const int64_t line = first + i;
        FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
          if (fetches) prefetch(codes[p], line * kQuadBytes + kJustAhead);
          FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const auto both = load<U32>(codes[p] + line * kQuadBytes + v * kVectorBytes);
            FLP_UNROLL for (int second = 0; second < 2; ++second) {
              U32& sum = chains[(2 * i + second) % kChains].at[0][p][v];
              sum = dot(sum, splat_at(args.x + (2 * line + second) * kQuad),
                        decoder.quad(both, second));
            }
          }
        }
      }
    }
    FLP_UNROLL for (int chain = 0; chain < kChains; ++chain) sums.add(chains[chain]);
  }
};

inline void multiply_codes(const ScaledArgs& given) {
  const int32_t shift = *given.shifts - CodeSums::kUnflip;
  ScaledArgs args = given;
  args.shifts = &shift;
  stream_row<IntoResults<CodeSums>>(args, args.product.sums.columns);
}

FLP_END_SET_CODE
