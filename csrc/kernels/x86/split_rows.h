// An exact product of full bytes on AVX2, at two instructions for most vectors of weights.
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

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/unaligned.h"
#include "kernels/generic/int8.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

constexpr int kSpanQuads = kOctetSpan / kQuad;
constexpr uint32_t kEachByte = 0x01010101;
constexpr uint32_t kEachWord = 0x00010001;

// Gives every word of an octet the combination of all four.
template <typename Combine>
FLP_INLINE U16 across_octets(U16 words) {
  words = Combine::of(words, as<U16>(_mm256_shuffle_epi32(raw(words), 0b10'11'00'01)));
  return Combine::of(words, as<U16>(_mm256_shuffle_epi32(raw(words), 0b01'00'11'10)));
}

struct WrappingSum {
  FLP_INLINE static U16 of(U16 a, U16 b) { return a + b; }
};
struct SaturatingSum {
  FLP_INLINE static U16 of(U16 a, U16 b) { return as<U16>(_mm256_adds_epu16(raw(a), raw(b))); }
};
struct Largest {
  FLP_INLINE static U16 of(U16 a, U16 b) { return max(a, b); }
};

FLP_INLINE U16 pair_sums(U32 x) { return multiply_pairs(splat(kEachByte), x); }

// Rule 1. Without its second byte, any pair is safe, and so is that byte alone.
FLP_INLINE U32 bytes_that_saturate(U32 x) {
  const auto magnitudes = as<I16>(_mm256_abs_epi16(raw(pair_sums(x))));
  return x & as<U32>(magnitudes > 128) & 0xFF00FF00U;
}

// Rule 2. Takes an octet's largest pairs, until the square of its norm is at most `limit`.
FLP_INLINE U32 pairs_that_overflow(U32 x, uint16_t limit) {
  U16 squares = even_bytes(x) * even_bytes(x) + odd_bytes(x) * odd_bytes(x);
  U32 taken = {};
  while (true) {
    const I16 is_over = across_octets<SaturatingSum>(squares) > limit;
    if (_mm256_movemask_epi8(raw(is_over)) == 0) [[likely]] {
      return x & taken;
    }
    taken |= as<U32>(is_over & (squares == across_octets<Largest>(squares)));
    squares &= ~as<U16>(taken);
  }
}

class LeftoverList {
 public:
  FLP_INLINE explicit LeftoverList(uint8_t* start) : start_(start), end_(start) {}

  // Appends those of a band's quads that are not zero.
  FLP_INLINE void append(U32 quads, int64_t first_quad) {
    auto lanes = static_cast<uint32_t>(_mm256_movemask_ps(as<F32>(quads != 0)));
    for (; lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      const auto line = static_cast<uint32_t>((first_quad + lane) * kQuadBytes);
      write(end_, SplitRow::Leftover{line, quads[lane]});
      end_ += sizeof(SplitRow::Leftover);
    }
    sums_ = dot_words(sums_, as<U32>(pair_sums(quads)), splat(kEachWord));
  }

  FLP_INLINE SplitRow::Summary summary() const {
    uint32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums_[lane];
    return {static_cast<uint32_t>(end_ - start_), -sum * 128};
  }

 private:
  uint8_t* start_;
  uint8_t* end_;
  U32 sums_ = {};
};

inline SplitRow::Summary split_row(uint8_t* row, SplitRow layout, uint16_t limit) {
  LeftoverList leftovers(row + layout.leftovers());
  for (int64_t k = 0; k < layout.inputs; k += kBandDepth) {
    auto x = load<U32>(row + k);
    const U32 saturating = bytes_that_saturate(x);
    const U32 overflowing = pairs_that_overflow(x ^ saturating, limit);
    leftovers.append(saturating, k / kQuad);
    leftovers.append(overflowing, k / kQuad);
    x ^= saturating ^ overflowing;
    store(row + k, x);
    const auto biases = as<U32>(-across_octets<WrappingSum>(pair_sums(x)) * 128);
    write(row + layout.biases() + k / kOctetSpan * 4, biases[0]);
    write(row + layout.biases() + k / kOctetSpan * 4 + 4, biases[kSpanQuads]);
  }
  return leftovers.summary();
}

// A tile goes through its rows' leftovers side by side, in one loop whose end is hard to predict
// instead of several. So zeros pad their lists to the same length.
template <int kTileRows>
void split_rows(Sheet<uint8_t> rows, uint32_t largest_octet_square) {
  const SplitRow layout{rows.columns};
  // It has to stay below a sum of squares that has saturated.
  const auto limit = static_cast<uint16_t>(
      std::min<uint32_t>(INT16_MAX * INT16_MAX / std::max(largest_octet_square, 1U), 0xFFFE));
  for (const Range tile : Pieces{{0, rows.rows}, kTileRows}) {
    SplitRow::Summary summaries[kTileRows];
    uint32_t longest = 0;
    for (int64_t r = 0; r < tile.size(); ++r) {
      summaries[r] = split_row(rows.row(tile.begin + r), layout, limit);
      longest = std::max(longest, summaries[r].leftover_bytes);
    }
    for (int64_t r = 0; r < tile.size(); ++r) {
      uint8_t* row = rows.row(tile.begin + r);
      uint8_t* list = row + layout.leftovers();
      std::fill(list + summaries[r].leftover_bytes, list + longest, 0);
      write(row + layout.summary(), SplitRow::Summary{longest, summaries[r].bias});
    }
  }
}

template <TileShape kTile>
struct SplitSums {
  static constexpr TileShape kShape = kTile;
  static constexpr bool kWidens = false;

  template <int kRows, int kPanels>
  FLP_INLINE static void sum(const Int8Args& args, TilePlace place,
                             Accumulators<U32, kRows, kPanels>& sums) {
    const SplitRow layout{args.bands * kBandDepth};
    const Lookahead<kRows, kPanels> lookahead(args, place.row, kShape);
    Int8Operands<kRows, kPanels> tile(args, place);
    // Where the span's biases lie, counted from its x. Each span moves x on by 16 bytes, and the
    // biases by 4.
    int64_t bias_at = layout.biases();
    for (int64_t bands = args.bands; bands > 0; --bands) {
      lookahead.fetch_band(tile);
      FLP_UNROLL for (int span = 0; span < kBandQuads / kSpanQuads; ++span) {
        FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
          add_span(tile, p, span * kSpanQuads, bias_at + 4 * span, sums);
        }
      }
      tile.advance(kBandQuads);
      bias_at += kBandDepth / kOctetSpan * 4 - kBandDepth;
    }
    // Last, when their weights are in cache.
    tile.advance(-args.bands * kBandQuads);
    FLP_UNROLL for (int p = 0; p < kPanels; ++p) add_leftovers(tile, p, layout, sums);
  }

  // From memory each time, since the tile has no register to spare.
  template <uint32_t kValue>
  FLP_INLINE static U32 constant() {
    static constexpr U32 kVector = U32{} + kValue;
    U32 vector;
    asm volatile("vmovdqa %1, %0" : "=x"(vector) : "m"(kVector));
    return vector;
  }

  template <int kRows, int kPanels>
  FLP_INLINE static void add_span(const Int8Operands<kRows, kPanels>& tile, int p, int first_quad,
                                  int64_t bias_at, Accumulators<U32, kRows, kPanels>& sums) {
    U16 words[kRows][kPanelVectors];
    FLP_UNROLL for (int quad = first_quad; quad < first_quad + kSpanQuads; ++quad) {
      const U32 flip = constant<0x80 * kEachByte>();
      U32 w[kPanelVectors];
      FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) w[v] = tile.weights_at(p, quad, v) ^ flip;
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        const U32 x = tile.x_at(r, quad * kQuad);
        FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const U16 so_far = quad == first_quad ? as<U16>(tile.x_at(r, bias_at)) : words[r][v];
          U16 word = so_far + multiply_pairs(w[v], x);
          pin(word);
          words[r][v] = word;
        }
      }
    }
    const U32 ones = constant<kEachWord>();
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums.at[r][p][v] = dot_words(sums.at[r][p][v], as<U32>(words[r][v]), ones);
      }
    }
  }

  template <int kRows, int kPanels>
  FLP_INLINE static void add_leftovers(const Int8Operands<kRows, kPanels>& tile, int p,
                                       SplitRow layout, Accumulators<U32, kRows, kPanels>& sums) {
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      const U32 bias = tile.x_at(r, layout.summary() + offsetof(SplitRow::Summary, bias));
      FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums.at[r][p][v] += bias;
    }
    // One length serves all, since the sweep takes the same rows together as `split_rows` did.
    const int64_t end = layout.leftovers() + read<uint32_t>(tile.x[0] + layout.summary());
    for (int64_t at = layout.leftovers(); at < end; at += sizeof(SplitRow::Leftover)) {
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        const uint8_t* line = tile.weights[p] + read<uint32_t>(tile.x[r] + at);
        const U32 x = tile.x_at(r, at + offsetof(SplitRow::Leftover, quad));
        FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const U32 w = load<U32>(line + v * kVectorBytes) ^ 0x80 * kEachByte;
          sums.at[r][p][v] =
              dot_words(sums.at[r][p][v], as<U32>(multiply_pairs(w, x)), splat(kEachWord));
        }
      }
    }
  }
};

FLP_END_SET_CODE
