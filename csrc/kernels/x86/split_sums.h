// An exact product of full bytes without VNNI, at two instructions for most vectors of weights.
//
// vpmaddubsw multiplies unsigned by signed bytes, and adds each pair of products into a word, where
// they may saturate. FBGEMM lets them, and then widens every vector of words to 32 bits.
// `dot_bytes` is exact, at four instructions. This kernel is exact too, and widens only every
// fourth vector.
//
// It gives the unsigned side to the weights, as w + 128, so that whether anything can go wrong
// depends on x. A word sums one pair from each of four quads, which makes an octet:
//
//     x, signed    | 0 1 | 2 3 |   | 4 5 | 6 7 |   | 8 9 | 10 11 |   | 12 13 | 14 15 |
//     its word       low  high       low  high       low   high         low     high
//
// 1. A pair cannot saturate if |x0 + x1| is at most 128. With equal signs its products come to at
//    most 255 * 128, and with opposite signs they partly cancel.
// 2. The words wrap, and start at a bias of -128 times the sum of their octet of x. So each ends as
//    the true sum of x * w, if that fits 16 bits. By Cauchy and Schwarz it does, if the norm of the
//    octet of x times the largest norm of an octet of weights is at most 32767.
//
// Rotated rows are bell-shaped, so nearly all of a row obeys both rules. `split_rows` moves the few
// values that do not into a list of leftovers, which are multiplied one quad at a time. Any row
// gives the right result; an unusual one just has more leftovers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/unaligned.h"
#include "kernels/generic/int8.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

constexpr int kSpanQuads = kOctetSpan / kQuad;
constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kEachWord = 0x00010001;

template <TileShape kTile>
struct SplitSums {
  static constexpr TileShape kShape = kTile;
  static constexpr bool kWidens = false;
  // The panels whose words are summed together, as many as the registers hold. GCC would spill each
  // broadcast of x to keep it for a second round.
  template <int kPanels>
  static constexpr int kHeld = kLanes == 16 ? kPanels : 1;

  template <int kRows, int kPanels>
  FLP_INLINE static void sum(const Int8Args& args, TilePlace place,
                             Accumulators<U32, kRows, kPanels>& sums) {
    const SplitRow layout{args.bands * kBandDepth};
    Lookahead<kRows, kPanels> lookahead(args, place, kShape);
    Int8Operands<kRows, kPanels> tile(args, place);
    // Where the span's biases lie, counted from its x. Each span moves x on by 16 bytes, and the
    // biases by 4.
    int64_t bias_at = layout.biases();
    for (int64_t bands = args.bands; bands > 0; --bands) {
      lookahead.fetch_band(tile);
      FLP_UNROLL for (int span = 0; span < kBandQuads / kSpanQuads; ++span) {
        FLP_UNROLL for (int p = 0; p < kPanels; p += kHeld<kPanels>) {
          add_span(tile, p, span * kSpanQuads, bias_at + 4 * span, sums);
        }
      }
      tile.advance(kBandQuads);
      bias_at += kBandDepth / kOctetSpan * 4 - kBandDepth;
    }
    // Last, when their weights are in cache.
    tile.advance(-args.bands * kBandQuads);
    add_leftovers(tile, layout, sums);
  }

  // From memory each time on AVX2, where the tile has no register to spare.
  template <uint32_t kValue>
  FLP_INLINE static U32 constant() {
    static constexpr U32 kVector = U32{} + kValue;
    U32 vector = kVector;
    if constexpr (kLanes == 8) asm volatile("vmovdqa %1, %0" : "=x"(vector) : "m"(kVector));
    return vector;
  }

  template <int kRows, int kPanels>
  FLP_INLINE static void add_span(const Int8Operands<kRows, kPanels>& tile, int first_panel,
                                  int first_quad, int64_t bias_at,
                                  Accumulators<U32, kRows, kPanels>& sums) {
    constexpr int kVectors = kHeld<kPanels> * kPanelVectors;
    U16 words[kRows][kVectors];
    FLP_UNROLL for (int quad = first_quad; quad < first_quad + kSpanQuads; ++quad) {
      const U32 flip = constant<0x80 * kEachByte>();
      U32 w[kVectors];
      FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
        w[v] = tile.weights_at(first_panel + v / kPanelVectors, quad, v % kPanelVectors) ^ flip;
      }
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        const U32 x = tile.x_at(r, quad * kQuad);
        // Zen 3 deals instructions to its two schedulers in turn, and each has one multiplier. So
        // the multiplies stand next to each other.
        U16 products[kVectors];
        FLP_UNROLL for (int v = 0; v < kVectors; ++v) pin(products[v] = multiply_pairs(w[v], x));
        FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
          const U16 so_far = quad == first_quad ? as<U16>(tile.x_at(r, bias_at)) : words[r][v];
          pin(words[r][v] = so_far + products[v]);
        }
      }
    }
    const U32 ones = constant<kEachWord>();
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
        U32& sum = sums.at[r][first_panel + v / kPanelVectors][v % kPanelVectors];
        sum = dot_words(sum, as<U32>(words[r][v]), ones);
      }
    }
  }

  template <int kRows, int kPanels>
  FLP_INLINE static void add_leftovers(const Int8Operands<kRows, kPanels>& tile, SplitRow layout,
                                       Accumulators<U32, kRows, kPanels>& sums) {
    constexpr int kVectors = kPanels * kPanelVectors;
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      const U32 bias = tile.x_at(r, layout.summary() + offsetof(SplitRow::Summary, bias));
      FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums.at[r][v / kPanelVectors][v % kPanelVectors] += bias;
      }
    }
    // One length serves all, since the sweep takes the same rows together as `split_rows` did.
    const int64_t end = layout.leftovers() + read<uint32_t>(tile.x[0] + layout.summary());
    for (int64_t at = layout.leftovers(); at < end; at += sizeof(SplitRow::Leftover)) {
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        const auto line = read<uint32_t>(tile.x[r] + at);
        const U32 x = tile.x_at(r, at + offsetof(SplitRow::Leftover, quad));
        FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
          FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const U32 w = load<U32>(tile.weights[p] + line + v * kVectorBytes) ^ 0x80 * kEachByte;
            sums.at[r][p][v] =
                dot_words(sums.at[r][p][v], as<U32>(multiply_pairs(w, x)), splat(kEachWord));
          }
        }
      }
    }
  }
};

FLP_END_SET_CODE
