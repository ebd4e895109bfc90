// Integer attention's two products for a few queries, as in generating. They read keys and values
// where they lie, since laying them out for the tiles would take longer than the products do.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention_arguments.h"
#include "kernels/generic/quantize_heads.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

// A cache comes from memory. This many rows take about as long as a line does to arrive.
constexpr int64_t kCachedRowsAhead = 16;

FLP_INLINE void prefetch_rows(QuantizedHead rows, int64_t first) {
  for (int64_t byte = 0; byte < kLanes * rows.stride; byte += 64) {
    prefetch(rows.data, (first + kCachedRowsAhead) * rows.stride + byte);
  }
}

// Lane i of the result is the product of the query with key i.
template <typename Sums>
FLP_INLINE U32 dot_keys(const uint8_t* query, const uint8_t* const (&keys)[kLanes], int64_t pairs) {
  Sums sums[kLanes];
  for (int64_t step = 0; step + kLanes <= pairs; step += kLanes) {
    const auto q = load<U32>(query + 4 * step);
    FLP_UNROLL for (int i = 0; i < kLanes; ++i) sums[i].add(q, load<U32>(keys[i] + 4 * step));
  }
  if (pairs % kLanes != 0) {
    const int64_t k = within_row(round_down(pairs, kLanes), pairs);
    const auto counted = static_cast<int32_t>(round_down(pairs, kLanes) - k);
    const U32 q = lane_numbers() < counted ? U32{} : load_bytes<U32>(query + 4 * k, 4 * pairs);
    FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
      sums[i].add(q, load_bytes<U32>(keys[i] + 4 * k, 4 * pairs));
    }
  }
  U32 totals[kLanes];
  FLP_UNROLL for (int i = 0; i < kLanes; ++i) totals[i] = sums[i].total();
  return join_lanes<add_lanes>(totals);
}

// The values are fetched along with the keys, because a core reads two streams faster than one.
template <typename Sums>
void score_in_place(const InPlaceScoreArgs& given) {
  const auto [queries, query_factors, keys, values, value_scales, scores] = given;
  const int64_t pairs = (keys.columns - kRowScaleBytes) / 4;
  for (int64_t first = 0; first < keys.rows; first += kLanes) {
    prefetch_rows(keys, first);
    prefetch_rows(values, first);
    const uint8_t* rows[kLanes];
    F32 key_scales = {};
    FLP_UNROLL for (int i = 0; i < kLanes; ++i) {
      const int64_t key = std::min(first + i, keys.rows - 1);
      rows[i] = keys.row(key);
      key_scales[i] = scale_of(keys, key);
      value_scales[first + i] = scale_of(values, key);
    }
    for (int64_t r = 0; r < queries.rows; ++r) {
      const F32 products = to_float(as<I32>(dot_keys<Sums>(queries.row(r), rows, pairs)));
      store(scores.row(r) + first, products * key_scales * query_factors[r]);
    }
  }
}

// A vector of a value's bytes has four features in each lane. This takes one such vector of every
// value, from `column` on, and leaves feature 4 * lane + i in sums[row][i][lane].
template <typename Sums, int kRows, bool kIsShort>
FLP_INLINE void mix_vector(const InPlaceMixArgs& args, int64_t row, int64_t column,
                           Sums (&sums)[kRows][4]) {
  const QuantizedHead values = args.values;
  const uint8_t* weights = args.weights + row * args.row_bytes;
  const int64_t row_bytes = args.row_bytes;
  const auto bytes_of = [&](int64_t key) {
    const uint8_t* bytes = values.row(key) + column;
    return kIsShort ? load_bytes<U32>(bytes, values.columns) : load<U32>(bytes);
  };
  for (int64_t key = 0; key < values.rows; key += 2, weights += 4) {
    const U32 low = bytes_of(key);
    const U32 high = bytes_of(std::min(key + 1, values.rows - 1));
    FLP_UNROLL for (int i = 0; i < 4; ++i) {
      const U16 words =
          as<U16>(i < 2 ? blend_words(low, high << 16) : blend_words(low >> 16, high));
      const U32 pairs = as<U32>(i % 2 == 0 ? words & 0xFF : words >> 8);
      FLP_UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][i].add(splat_at(weights + r * row_bytes), pairs);
      }
    }
  }
}

// What the values' offset adds to each of a row's sums.
FLP_INLINE uint32_t offset_of_sums(const InPlaceMixArgs& args, int64_t row) {
  U32 sums = {};
  for (int64_t key = 0; key < args.values.rows; key += kLanes) {
    sums += widen_words(load<Narrow>(args.weights + row * args.row_bytes + 2 * key));
  }
  return sum_of_lanes(sums) * kValueOffset;
}

template <typename Sums, int kRows>
[[gnu::noinline]] void mix_rows(const InPlaceMixArgs& args, int64_t row) {
  const int64_t width = args.sums.columns;
  uint32_t offsets[kRows];
  FLP_UNROLL for (int r = 0; r < kRows; ++r) offsets[r] = offset_of_sums(args, row + r);
  for (const Range features : Pieces{{0, width}, kVectorBytes}) {
    // The last vector overlaps its neighbour, and so stays in the row.
    const int64_t column = std::max<int64_t>(std::min(features.begin, width - kVectorBytes), 0);
    Sums sums[kRows][4];
    args.values.columns < kVectorBytes ? mix_vector<Sums, kRows, true>(args, row, column, sums)
                                       : mix_vector<Sums, kRows, false>(args, row, column, sums);
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      uint32_t parts[4][kLanes];
      FLP_UNROLL for (int i = 0; i < 4; ++i) store(parts[i], sums[r][i].total() - offsets[r]);
      uint32_t in_order[4 * kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        FLP_UNROLL for (int i = 0; i < 4; ++i) in_order[4 * lane + i] = parts[i][lane];
      }
      uint32_t* target = args.sums.row(row + r);
      for (int64_t k = features.begin; k < features.end; ++k) target[k] += in_order[k - column];
    }
  }
}

template <typename Sums, int kRows>
void mix_rows_from(const InPlaceMixArgs& args, int64_t row) {
  for (; row + kRows <= args.sums.rows; row += kRows) mix_rows<Sums, kRows>(args, row);
  if constexpr (kRows > 1) mix_rows_from<Sums, kRows - 1>(args, row);
}

template <typename Sums, int kRows>
void mix_in_place(const InPlaceMixArgs& args) {
  mix_rows_from<Sums, kRows>(args, 0);
}

FLP_END_SET_CODE
