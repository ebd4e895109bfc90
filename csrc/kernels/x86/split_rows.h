// Makes rows of bytes obey the two rules of split_sums.h, and lists their leftovers. A band is one
// vector of AVX2, so the 512-bit set takes this kernel from there.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/unaligned.h"
#include "kernels/generic/int8.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/primitives.h"
#include "kernels/x86/split_sums.h"

FLP_BEGIN_SET_CODE

constexpr int kMostTileRows = 12;  // in a set that splits its rows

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

// Both rules at once, and quickly. A byte of -128 has its square overestimated.
FLP_INLINE bool obeys_rules(U32 x, uint16_t limit) {
  const auto magnitudes = as<U32>(_mm256_abs_epi8(raw(x)));
  const U16 norms = across_octets<SaturatingSum>(multiply_pairs(magnitudes, magnitudes));
  const __m256i pairs = _mm256_abs_epi16(raw(pair_sums(x)));
  const __m256i excess = _mm256_subs_epu16(raw(norms), raw(U16{} + limit)) |
                         _mm256_subs_epu16(pairs, raw(U16{} + 128));
  return _mm256_testz_si256(excess, excess) != 0;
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
    if (!obeys_rules(x, limit)) {
      const U32 saturating = bytes_that_saturate(x);
      const U32 overflowing = pairs_that_overflow(x ^ saturating, limit);
      leftovers.append(saturating, k / kQuad);
      leftovers.append(overflowing, k / kQuad);
      x ^= saturating ^ overflowing;
      store(row + k, x);
    }
    const auto biases = as<U32>(-across_octets<WrappingSum>(pair_sums(x)) * 128);
    const __m256i both = _mm256_permutevar8x32_epi32(raw(biases), raw(lane_numbers() * kSpanQuads));
    write(row + layout.biases() + k / kOctetSpan * 4, both[0]);
  }
  return leftovers.summary();
}

// A tile goes through its rows' leftovers side by side, in one loop whose end is hard to predict
// instead of several. So zeros pad their lists to the same length.
inline void split_rows(Sheet<uint8_t> rows, int tile_rows, uint32_t largest_octet_square) {
  const SplitRow layout{rows.columns};
  // It has to stay below a sum of squares that has saturated.
  const auto limit = static_cast<uint16_t>(
      std::min<uint32_t>(INT16_MAX * INT16_MAX / std::max(largest_octet_square, 1U), 0xFFFE));
  for (const Range tile : Pieces{{0, rows.rows}, tile_rows}) {
    SplitRow::Summary summaries[kMostTileRows];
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

FLP_END_SET_CODE
