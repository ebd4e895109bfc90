// Quantizes rows of heads (see kernels/attention_arguments.h), and lays them out for the tiles.
//
// Quantizing the floats that a quantized row stands for gives a row that stands for the same ones.
// So a cache keeps its bits when it is read as floats and passed back.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/attention_arguments.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

constexpr int64_t kFloatBytes = sizeof(float);
constexpr int kLeastScaleExponent = -126;

FLP_INLINE float two_to_the(int exponent) { return float_of((exponent + 127) << 23); }

// A row is only a few vectors long, so up to kLanes rows are measured together. Each gets a lane.
struct RowSizes {
  F32 squares;  // of their lengths; the last bits depend on the set, so these are only estimates
  F32 largest;  // of their magnitudes, with NaN above infinity
};

FLP_INLINE RowSizes measure_rows(MatrixView<const float> rows) {
  constexpr int kChains = kLanes == 16 ? 8 : 4;  // as many rows as there are registers for
  const int64_t whole = round_down(rows.columns, kPanelWidth);
  U32 squares[kLanes];
  U32 largest[kLanes];
  FLP_UNROLL for (int64_t first = 0; first < kLanes; first += kChains) {
    const float* x[kChains];
    FLP_UNROLL for (int i = 0; i < kChains; ++i) {
      x[i] = rows.row(std::min(first + i, rows.rows - 1));
      squares[first + i] = largest[first + i] = U32{};
    }
    const auto add = [&](int64_t row, F32 values) {
      squares[row] = as<U32>(fma(values, values, as<F32>(squares[row])));
      largest[row] = max(largest[row], as<U32>(magnitude_bits(values)));
    };
    for (int64_t k = 0; k < whole; k += kPanelWidth) {
      FLP_UNROLL for (int64_t v = 0; v < kPanelWidth; v += kLanes) {
        FLP_UNROLL for (int i = 0; i < kChains; ++i) add(first + i, load<F32>(x[i] + k + v));
      }
    }
    for (int64_t k = whole; k < rows.columns; k += kLanes) {
      FLP_UNROLL for (int i = 0; i < kChains; ++i) {
        add(first + i, load_first(x[i] + k, rows.columns - k));
      }
    }
  }
  return {as<F32>(join_lanes<add_floats>(squares)), as<F32>(join_lanes<larger_lanes>(largest))};
}

// A vector of x times `factor`, plus `offset`. Each lane has that, rounded, in its low bits.
FLP_INLINE I32 rounded(const float* x, float factor, float offset = 0) {
  return as<I32>(fma(load<F32>(x), splat(factor), splat(kRoundingShift + offset)));
}

template <typename Codes>
FLP_INLINE void round_band(const float* x, float factor, uint8_t* codes) {
  I32 levels[kBandVectors];
  FLP_UNROLL for (int v = 0; v < kBandVectors; ++v) {
    levels[v] = rounded(x + v * kLanes, factor, Codes::kOffset);
  }
  Codes::store_levels(codes, levels);
}

// The inner loop goes down the rows, since a row has only a few bands. Meanwhile it fetches the
// rows `ahead` bytes on.
template <typename Codes>
FLP_INLINE void round_rows(MatrixView<const float> rows, const float* factors,
                           MatrixView<uint8_t> codes, int64_t ahead) {
  const int64_t whole = round_down(rows.columns, kBandDepth);
  for (int64_t k = 0; k < whole; k += kBandDepth) {
    for (int64_t i = 0; i < rows.rows; ++i) {
      prefetch<Into::kL1, kBandDepth * kFloatBytes / 64>(rows.row(i) + k, ahead);
      round_band<Codes>(rows.row(i) + k, factors[i], codes.row(i) + k * Codes::kBytes);
    }
  }
  const int64_t rest = rows.columns - whole;
  for (int64_t i = 0; i < rows.rows && rest > 0; ++i) {
    float source[kBandDepth] = {};
    uint8_t target[kBandDepth * Codes::kBytes];
    std::memcpy(source, rows.row(i) + whole, rest * kFloatBytes);
    round_band<Codes>(source, factors[i], target);
    std::memcpy(codes.row(i) + whole * Codes::kBytes, target,
                round_up(rest, Codes::kMultiple) * Codes::kBytes);
  }
}

// The least exponent under which these magnitudes round to 32767 at most.
FLP_INLINE I32 exponents_for_words(F32 largest) {
  return as<I32>((as<U32>(largest) + 0x100) >> 23) - 127 - 14;
}

// Queries and keys. A scale is the least power of two under which the codes fit int16, and are a
// vector shorter than 2^kLengthBits.
template <int kLengthBits>
struct WordCodes {
  static constexpr int kBytes = 2;
  static constexpr int kMultiple = 2;  // of a row's codes, which a zero fills up
  static constexpr int32_t kOffset = 0;

  // By that definition, for codes that fit from `exponent` on.
  [[gnu::noinline]] static float least_scale(const float* x, int64_t count, int exponent) {
    for (;; ++exponent) {
      const float inverse = two_to_the(-exponent);
      int64_t square = 0;
      for (int64_t k = 0; k < count; ++k) {
        const auto code = static_cast<int32_t>(x[k] * inverse + kRoundingShift - kRoundingShift);
        square += static_cast<int32_t>(code * code);
      }
      if (square < int64_t{1} << (2 * kLengthBits)) return two_to_the(exponent);
    }
  }

  [[gnu::noinline]] static float extreme_scale(const float* x, int64_t count) {
    const float largest = float_of(largest_magnitude_bits(x, count));
    if (largest == 0 || !std::isfinite(largest)) return largest == 0 ? 0 : NAN;
    const int exponent = exponents_for_words(splat(largest))[0];
    return least_scale(x, count, std::max(exponent, kLeastScaleExponent));
  }

  // A row's own length settles its scale, unless that is so near a power of two that rounding could
  // take it across. Rounding moves each code by half at most, and the estimate has errors too.
  FLP_INLINE static F32 scales(MatrixView<const float> rows) {
    const auto features = static_cast<float>(rows.columns);
    const float margin =
        (std::sqrt(features) + 1) * two_to_the(1 - kLengthBits) + features * 0x1p-23F;
    const RowSizes sizes = measure_rows(rows);
    const F32 squares = sizes.squares;
    // The codes of a short vector fit int16 in any case.
    const I32 least =
        kLengthBits > 14 ? exponents_for_words(sizes.largest) : I32{} + kLeastScaleExponent;
    const auto exponents = [&](F32 square) {
      return max((((as<I32>(square) >> 23) - 127) >> 1) + 1 - kLengthBits, least);
    };
    const I32 low = exponents(squares * (1 - margin));
    const I32 is_extreme = !(squares > 0x1p-80F && squares < 0x1p80F);
    const I32 is_open = is_extreme | (low != exponents(squares * (1 + margin)));
    auto scales = as<F32>(as<U32>(low + 127) << 23);
    if (!any_negative(is_open)) return scales;
    FLP_KEEP_LOOP for (int i = 0; i < rows.rows; ++i) {
      if (is_open[i] == 0) continue;
      const float* x = rows.row(i);
      scales[i] = is_extreme[i] != 0 ? extreme_scale(x, rows.columns)
                                     : least_scale(x, rows.columns, low[i]);
    }
    return scales;
  }

  FLP_INLINE static void store_levels(uint8_t* target, const I32 (&levels)[kBandVectors]) {
    FLP_UNROLL for (int v = 0; v < kBandVectors; v += 2) {
      store(target + v * kLanes * kBytes, narrow_to_words(levels[v], levels[v + 1]));
    }
  }
};

struct ValueCodes {
  static constexpr int kBytes = 1;
  static constexpr int kMultiple = 1;
  static constexpr int32_t kOffset = kValueOffset;

  // They have 16 bits, so that their products with a code are exact.
  FLP_INLINE static F32 scales(MatrixView<const float> rows) {
    const F32 largest = measure_rows(rows).largest;
    const auto scales = as<F32>(as<U32>(largest / kLargestValueCode) & ~0xFFU);
    const F32 usual = max(scales, splat(two_to_the(kLeastScaleExponent)));
    return largest == 0 ? F32{} : largest < INFINITY ? usual : splat(NAN);
  }

  FLP_INLINE static void store_levels(uint8_t* target, I32 (&levels)[kBandVectors]) {
    FLP_UNROLL for (I32& level : levels) level &= 0xFF;
    store_band(target, levels);
  }
};

// A vector of scales is the end of a long chain of dependent instructions. So two are made before
// either is used.
constexpr int64_t kRowsPerPiece = 2 * kLanes;

// `scales` needs room for a whole last vector.
template <typename Codes>
FLP_INLINE void find_scales(MatrixView<const float> rows, float* scales,
                            float (&inverses)[kRowsPerPiece]) {
  for (const Range some : Pieces{{0, rows.rows}, kLanes}) {
    const F32 found = Codes::scales(rows.rows_in(some));
    store(scales + some.begin, found);
    store(inverses + some.begin, 1.0F / found);
  }
}

// In bytes. The rows may lie a page apart, and then the processor does not fetch ahead by itself.
FLP_INLINE int64_t distance_to_next(MatrixView<const float> all, Range piece) {
  return piece.end < all.rows ? kRowsPerPiece * all.stride * kFloatBytes : 0;
}

template <typename Codes>
void quantize_head(const MatrixView<const float>& given, const MatrixView<uint8_t>& room) {
  const MatrixView<const float> all = given;  // which the stores cannot alias
  const MatrixView<uint8_t> target = room;
  const int64_t bytes = target.columns - kRowScaleBytes;
  for (const Range piece : Pieces{{0, all.rows}, kRowsPerPiece}) {
    const MatrixView<const float> rows = all.rows_in(piece);
    float scales[kRowsPerPiece];
    float inverses[kRowsPerPiece];
    find_scales<Codes>(rows, scales, inverses);
    const int64_t ahead = distance_to_next(all, piece);
    round_rows<Codes>(rows, inverses, target.rows_in(piece), ahead);
    for (int64_t i = 0; i < rows.rows; ++i) {
      uint8_t* codes = target.row(piece.begin + i);
      write(codes + bytes, scales[i]);
      if (!(scales[i] > 0)) [[unlikely]]
        std::memset(codes, Codes::kOffset, bytes);
    }
  }
}

// Where the vector at k starts. A row's last one overlaps its neighbour, and so stays in the row.
FLP_INLINE int64_t within_row(int64_t k, int64_t count) {
  return std::max<int64_t>(std::min(k, count - kLanes), 0);
}

// Each vector of `square` has pairs of one key's codes. In a panel, a lane gets a key, and a line a
// pair.
FLP_INLINE void store_key_lines(U32 (&square)[kLanes], PairPanels panels, int64_t key,
                                int64_t pair) {
  uint32_t* lanes = panels.from_panel(key / kPanelWidth).from_line(pair).data + key % kPanelWidth;
  transpose(square);
  FLP_UNROLL for (int i = 0; i < kLanes; ++i) store(lanes + i * kPanelWidth, square[i]);
}

// Spare lanes repeat the last key. A panel needs room for kLanes lines at least.
inline void make_key_panels(const QuantizedHead& given, PairPanels panels, float* scales) {
  const QuantizedHead keys = given;
  const int64_t pairs = (keys.columns - kRowScaleBytes) / 4;
  const int64_t last = keys.rows - 1;
  for (int64_t first = 0; first < round_up(keys.rows, kPanelWidth); first += kLanes) {
    const uint8_t* rows[kLanes];
    FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
      rows[i] = keys.row(std::min(first + i, last));
      scales[first + i] = read<float>(rows[i] + 4 * pairs);
    }
    for (int64_t step = 0; step < pairs; step += kLanes) {
      const int64_t k = within_row(step, pairs);
      U32 square[kLanes];
      FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
        prefetch(rows[i] + 4 * k, 2 * kPanelWidth * keys.stride);
        square[i] = load_bytes<U32>(rows[i] + 4 * k, 4 * pairs);
      }
      store_key_lines(square, panels, first, k);
    }
  }
}

// The same panels straight from floats, in whole bands of features. A key whose scale is 0 or NaN
// gets any codes, since the scale alone then decides its scores. Lanes past the last vector of keys
// stay unset, and their scores are hidden.
inline void quantize_key_panels(const MatrixView<const float>& given, PairPanels panels,
                                float* scales) {
  const MatrixView<const float> all = given;
  for (const Range piece : Pieces{{0, all.rows}, kRowsPerPiece}) {
    float inverses[kRowsPerPiece];
    find_scales<WordCodes<kKeyLengthBits>>(all.rows_in(piece), scales + piece.begin, inverses);
    const int64_t ahead = distance_to_next(all, piece);
    for (const Range some : Pieces{piece, kLanes}) {
      const MatrixView<const float> keys = all.rows_in(some);
      const float* factors = inverses + (some.begin - piece.begin);
      for (int64_t k = 0; k < keys.columns; k += 2 * kLanes) {
        U32 square[kLanes];
        const float* x = keys.data + k;
        FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
          prefetch<Into::kL1, ceil_div(2 * kVectorBytes, 64)>(x, ahead);
          square[i] =
              as<U32>(narrow_to_words(rounded(x, factors[i]), rounded(x + kLanes, factors[i])));
          hide(x += i + 1 < keys.rows ? keys.stride : 0);
        }
        store_key_lines(square, panels, some.begin, k / 2);
      }
    }
  }
}

FLP_INLINE void store_pairs(const uint8_t* low, const uint8_t* high, uint32_t* line) {
  FLP_UNROLL for (int64_t v = 0; v < kPanelWidth; v += kLanes) {
    store(line + v, as<U16>(widen_bytes(low + v) | widen_bytes(high + v) << 16) - kValueOffset);
  }
}

// A lane gets a feature, and a line two keys. An odd key at the end is paired with itself, which
// does no harm, since the second weight is 0.
inline void make_value_panels(const QuantizedHead& given, PairPanels panels) {
  const QuantizedHead values = given;
  const int64_t count = values.columns - kRowScaleBytes;
  const int64_t whole = round_down(count, kPanelWidth);
  for (int64_t key = 0; key < values.rows; key += 2) {
    const uint8_t* low = values.row(key);
    const uint8_t* high = values.row(std::min(key + 1, values.rows - 1));
    uint32_t* line = panels.from_line(key / 2).data;
    for (int64_t k = 0; k < whole; k += kPanelWidth, line += panels.stride) {
      store_pairs(low + k, high + k, line);
    }
    if (whole < count) [[unlikely]] {
      uint8_t tails[2][kPanelWidth] = {};
      std::memcpy(tails[0], low + whole, count - whole);
      std::memcpy(tails[1], high + whole, count - whole);
      store_pairs(tails[0], tails[1], line);
    }
  }
}

// The same panels straight from floats, in whole panels of features. A value whose scale is 0 or
// NaN gets any codes, since its weight is then 0, or the result NaN.
inline void quantize_value_panels(const MatrixView<const float>& given, PairPanels panels,
                                  float* scales) {
  const MatrixView<const float> values = given;
  for (const Range piece : Pieces{{0, values.rows}, kRowsPerPiece}) {
    float inverses[kRowsPerPiece];
    find_scales<ValueCodes>(values.rows_in(piece), scales + piece.begin, inverses);
    const int64_t ahead = distance_to_next(values, piece);
    for (int64_t first = piece.begin; first < piece.end; first += 2) {
      const auto codes_of = [&](int64_t key) {
        return [x = values.row(key), factor = inverses[key - piece.begin], ahead](int64_t k) {
          if (k % kPanelWidth == 0) prefetch(x + k, ahead);
          return as<U32>(rounded(x + k, factor));
        };
      };
      const auto low_codes = codes_of(first);
      const auto high_codes = codes_of(std::min(first + 1, piece.end - 1));
      uint32_t* line = panels.from_line(first / 2).data;
      for (int64_t k = 0; k < values.columns; k += kPanelWidth, line += panels.stride) {
        FLP_UNROLL for (int64_t v = 0; v < kPanelWidth; v += kLanes) {
          store(line + v, blend_words(low_codes(k + v), high_codes(k + v) << 16));
        }
      }
    }
  }
}

FLP_END_SET_CODE
