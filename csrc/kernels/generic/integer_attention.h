// Integer attention's two products, and the softmax between them. Both products are one tile, in
// which each lane adds two int16 products at a time:
//
//                      a pair, broadcast         a panel's lanes       summed over
//     scores           two of a query's codes    16 keys               the features
//     mixed values     two of its weights        16 of the features    the keys
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/attention_arguments.h"
#include "kernels/generic/attention.h"
#include "kernels/generic/attention_in_place.h"
#include "kernels/generic/functions.h"
#include "kernels/generic/quantize_heads.h"
#include "kernels/generic/sweep.h"
#include "kernels/kernel_set.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

// A vector of sums. A set may keep it in another form until `total` is called.
struct PairSums {
  U32 sums = {};

  FLP_INLINE void add(U32 a, U32 b) { sums = dot_words(sums, a, b); }
  FLP_INLINE U32 total() const { return sums; }
};

FLP_INLINE void finish_sums(const ScoreArgs& args, int64_t row, int64_t column, U32 sums) {
  const F32 scaled = to_float(as<I32>(sums)) * load<F32>(args.key_scales + column);
  store(args.scores.row(row) + column, scaled * args.query_factors[row]);
}

FLP_INLINE void finish_sums(const MixArgs& args, int64_t row, int64_t column, U32 sums) {
  uint32_t* target = args.sums.row(row) + column;
  store(target, args.fresh ? sums : sums + load<U32>(target));
}

FLP_INLINE void finish_sums(const WholeMixArgs& args, int64_t row, int64_t column, U32 sums) {
  store(args.targets[row] + column, to_float(as<I32>(sums)) * args.factors[row]);
}

template <typename Sums, TileShape kTile>
struct PairTileKernel {
  static constexpr TileShape kShape = kTile;
  static constexpr bool kWidens = false;

  template <int kRows, int kPanels, typename Args>
  [[gnu::noinline]] static void run(const Args& given, int64_t row, int64_t panel) {
    constexpr int kVectors = kPanels * kPanelVectors;
    const PairProduct product = given.product;
    const uint8_t* pairs = product.pairs + row * product.row_bytes;
    const uint32_t* lines = product.panels.data + panel * product.panels.stride;
    Sums sums[kRows][kVectors];
    for (int64_t k = 0; k < product.depth; ++k, pairs += 4, lines += kPanelWidth) {
      U32 columns[kVectors];
      FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
        columns[v] = load<U32>(lines + v / kPanelVectors * product.panels.stride +
                               v % kPanelVectors * kLanes);
      }
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        const U32 pair = splat_at(pairs + r * product.row_bytes);
        FLP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v].add(pair, columns[v]);
      }
    }
    const Args args = given;  // or every store could have changed it
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
        finish_sums(args, row + r, panel * kPanelWidth + v * kLanes, sums[r][v].total());
      }
    }
  }
};

template <typename Tile>
void score_keys(const ScoreArgs& args) {
  sweep<Tile>(args, args.scores.rows, args.scores.columns);
}

template <typename Tile>
void mix_values(const MixArgs& args) {
  sweep<Tile>(args, args.sums.rows, args.sums.columns);
}

template <typename Tile>
void mix_and_store(const WholeMixArgs& args) {
  sweep<Tile>(args, args.rows, args.columns);
}

inline void cap_scores(MatrixView<float> scores, float factor) {
  for (int64_t row = 0; row < scores.rows; ++row) {
    for (int64_t k = 0; k < scores.columns; k += kLanes) {
      store(scores.row(row) + k, tanh(load<F32>(scores.row(row) + k)) * factor);
    }
  }
}

// 2^t within 1.1e-4, which is far less than what a value loses in its eight bits.
FLP_INLINE F32 rough_power_of_two(F32 t) {
  static constexpr float kOfFraction[] = {1.0F, 0.693282902F, 0.242210969F, 0.0550089292F};
  constexpr float kShift = kRoundingShift + 127;  // which leaves an exponent in the low bits
  const F32 shifted = t + kShift;
  return polynomial(kOfFraction, t - (shifted - kShift)) * as<F32>(as<U32>(shifted) << 23);
}

using Doubles = double __attribute__((vector_size(2 * kVectorBytes)));

// For `= {}`, GCC would use a string instruction, which takes long to start.
FLP_INLINE void clear(U32 (&vectors)[kLanes]) {
  U32 zero = {};
  pin(zero);
  FLP_UNROLL for (U32& vector : vectors) vector = zero;
}

// The next three take at most kLanes rows. Each row has a lane in what they take or give, since a
// short row would spend most of its time on joining its own lanes, and on dividing.
FLP_INLINE F32 origins_of(MatrixView<float> scores) {
  U32 highs[kLanes];
  clear(highs);
  for (int64_t row = 0; row < scores.rows; ++row) {
    highs[row] = as<U32>(largest_scores(scores.row(row), scores.columns));
  }
  const auto largest = as<F32>(join_lanes<larger_floats>(highs));
  return largest == -INFINITY ? F32{} : largest;
}

struct RowWeights {
  F32 totals;  // of the weights, in multiples of 2^-22
  U32 peaks;   // of their products with the scales; NaN counts as the largest
};

// Replaces each score by its weight 2^(score - origin) times its value's scale.
FLP_INLINE RowWeights scale_weights(MatrixView<float> scores, F32 origins,
                                    const float* value_scales) {
  Doubles totals = {};
  U32 sums[kLanes];
  U32 peaks[kLanes];
  clear(sums);
  clear(peaks);
  for (const Range part : Pieces{{0, scores.columns}, kWeightsInNarrowSum}) {
    for (int64_t row = 0; row < scores.rows; ++row) {
      float* own = scores.row(row);
      const float origin = origins[row];
      U32 sum = {};
      U32 peak = peaks[row];
      for (int64_t k = part.begin; k < part.end; k += kLanes) {
        const F32 exponent = load<F32>(own + k) - origin;
        const I32 is_too_small = exponent < kLeastLogWeight;
        const F32 weight = is_too_small ? F32{} : rough_power_of_two(exponent);
        const F32 scaled = is_too_small ? F32{} : weight * load<F32>(value_scales + k);
        store(own + k, scaled);
        sum += as<U32>(weight + kUnitShift);
        peak = max(peak, as<U32>(scaled));
      }
      sums[row] = sum;
      peaks[row] = peak;
    }
    const uint32_t shifts = static_cast<uint32_t>(part.size()) * bits_of(kUnitShift);
    totals += __builtin_convertvector(join_lanes<add_lanes>(sums) - shifts, Doubles);
  }
  return {__builtin_convertvector(totals, F32), join_lanes<larger_lanes>(peaks)};
}

// In place, to half the bytes. With an odd number of vectors, the last one is taken twice.
FLP_INLINE void round_to_words(MatrixView<float> weights, F32 factors) {
  const int64_t last = weights.columns - kLanes;
  for (int64_t row = 0; row < weights.rows; ++row) {
    float* own = weights.row(row);
    const float factor = factors[row];
    for (int64_t k = 0; k < weights.columns; k += 2 * kLanes) {
      store(own + k / 2, narrow_to_words(rounded(own + k, factor),
                                         rounded(own + std::min(k + kLanes, last), factor)));
    }
  }
}

inline void softmax_to_words(const MatrixView<float>& scores, const float* value_scales,
                             float* factors) {
  constexpr float kLeastPeak = 0x1p-100F;  // whose inverse is finite
  const int64_t rows_in_l1 = scores.columns <= kWeightsInNarrowSum ? kLanes : 4;
  for (const Range rows : Pieces{{0, scores.rows}, rows_in_l1}) {
    const MatrixView<float> some = scores.rows_in(rows);
    const auto [totals, largest] = scale_weights(some, origins_of(some), value_scales);
    const F32 peaks = max(as<F32>(largest), splat(kLeastPeak));
    const F32 results = peaks / kLargestWeightCode * (totals == 0 ? F32{} : 0x1p22F / totals);
    store_first(factors + rows.begin, largest > bits_of(INFINITY) ? splat(NAN) : results,
                rows.size());
    round_to_words(some, kLargestWeightCode / peaks);
  }
}

template <bool kHasTotals>
FLP_INLINE F32 total_at(const MixedRows& args, int64_t place) {
  const auto sums = load<I32>(args.sums.data + place);
  if constexpr (!kHasTotals) return to_float(sums);
  Doubles totals;
  std::memcpy(&totals, args.totals + place, sizeof totals);
  return __builtin_convertvector(totals + __builtin_convertvector(sums, Doubles), F32);
}

template <bool kHasTotals>
void store_totals(MixedRows args) {
  const int64_t count = args.sums.columns;
  const int64_t whole = round_down(count, kLanes);
  for (int64_t row = 0; row < args.sums.rows; ++row) {
    const auto result = [&, factor = args.factors[row]](int64_t k) {
      return total_at<kHasTotals>(args, row * args.sums.stride + k) * factor;
    };
    float* target = args.targets[row];
    for (int64_t k = 0; k < whole; k += kLanes) store(target + k, result(k));
    if (whole < count) store_first(target + whole, result(whole), count - whole);
  }
}

inline void store_mixed(const MixedRows& args) {
  args.totals != nullptr ? store_totals<true>(args) : store_totals<false>(args);
}

template <typename Set, typename Sums = PairSums>
AttentionKernels attention_kernels() {
  using Tile = PairTileKernel<Sums, Set::kAttention.tile>;
  return {
      .quantize = {quantize_head<WordCodes<kQueryLengthBits>>,
                   quantize_head<WordCodes<kKeyLengthBits>>, quantize_head<ValueCodes>},
      .make_key_panels = make_key_panels,
      .make_value_panels = make_value_panels,
      .quantize_key_panels = quantize_key_panels,
      .quantize_value_panels = quantize_value_panels,
      .score = score_keys<Tile>,
      .cap_scores = cap_scores,
      .attention_softmax = softmax_to_words,
      .mix = mix_values<Tile>,
      .store = store_mixed,
      .mix_and_store = mix_and_store<Tile>,
      .score_in_place = score_in_place<Sums, Set::kAttention.tile.rows / 2>,
      .mix_in_place = mix_in_place<Sums, Set::kAttention.tile.rows / 2>,
      .products_per_cycle = Set::kAttention.products_per_cycle,
  };
}

FLP_END_SET_CODE
