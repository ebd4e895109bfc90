// Integer attention's two products for a few queries, as in generating. They read keys and values
// where they lie, since laying them out for the tiles would take longer than the products do.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/attention_arguments.h"
#include "kernels/generic/quantize_heads.h"
#include "kernels/generic/sweep.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

// A cache comes from memory. This many bytes take about as long as a line does to arrive.
constexpr int64_t kCacheBytesAhead = 4096;
// A query's vector serves this many keys, and each key's vector serves all the tile's queries.
constexpr int kTileKeys = 4;

// Leaves each query's products with these keys in joined[query][part], for `join_lanes` to finish.
template <typename Sums, int kRows>
FLP_INLINE void dot_keys(const InPlaceScoreArgs& args, int64_t row,
                         const uint8_t* const (&keys)[kTileKeys],
                         U32 (&joined)[kRows][kLanes / kTileKeys], int part) {
  const int64_t bytes = args.keys.columns - kRowScaleBytes;
  Sums sums[kRows][kTileKeys];
  const auto add = [&](const auto& query_at, const auto& key_at) {
    U32 queries[kRows];
    FLP_UNROLL for (int r = 0; r < kRows; ++r) queries[r] = query_at(args.queries.row(row + r));
    FLP_UNROLL for (int i = 0; i < kTileKeys; ++i) {
      const U32 key = key_at(keys[i]);
      FLP_UNROLL for (int r = 0; r < kRows; ++r) sums[r][i].add(queries[r], key);
    }
  };
  int64_t k = 0;
  for (; k + kVectorBytes <= bytes; k += kVectorBytes) {
    const auto at = [k](const uint8_t* codes) { return load<U32>(codes + k); };
    add(at, at);
  }
  if (k < bytes) [[unlikely]] {
    // The last vector overlaps its neighbour, and zeros in the query leave out what they share.
    const int64_t start = 4 * within_row(k / 4, bytes / 4);
    const auto at = [=](const uint8_t* codes) { return load_bytes<U32>(codes + start, bytes); };
    const I32 is_shared = lane_numbers() < static_cast<int32_t>((k - start) / 4);
    add([&](const uint8_t* codes) { return is_shared ? U32{} : at(codes); }, at);
  }
  FLP_UNROLL for (int r = 0; r < kRows; ++r) {
    U32 totals[kTileKeys];
    FLP_UNROLL for (int i = 0; i < kTileKeys; ++i) totals[i] = sums[r][i].total();
    joined[r][part] = join_lanes<add_lanes, kTileKeys>(totals);
  }
}

FLP_INLINE void prefetch_rows(QuantizedHead rows, int64_t first) {
  for (int64_t byte = 0; byte < kTileKeys * rows.stride; byte += 64) {
    prefetch(rows.data, first * rows.stride + byte + kCacheBytesAhead);
  }
}

// The values are fetched along with the keys, because a core reads two streams faster than one.
template <typename Sums, int kRows>
[[gnu::noinline]] void score_rows(const InPlaceScoreArgs& given, int64_t row) {
  constexpr int kParts = kLanes / kTileKeys;
  const InPlaceScoreArgs args = given;
  for (int64_t first = 0; first < args.keys.rows; first += kLanes) {
    U32 parts[kRows][kParts];
    float key_scales[kLanes];
    FLP_KEEP_LOOP for (int part = 0; part < kParts; ++part) {
      prefetch_rows(args.keys, first + part * kTileKeys);
      prefetch_rows(args.values, first + part * kTileKeys);
      const uint8_t* keys[kTileKeys];
      FLP_UNROLL for (int i = 0; i < kTileKeys; ++i) {
        const int lane = part * kTileKeys + i;
        const int64_t key = std::min(first + lane, args.keys.rows - 1);
        keys[i] = args.keys.row(key);
        key_scales[lane] = scale_of(args.keys, key);
        args.value_scales[first + lane] = scale_of(args.values, key);
      }
      dot_keys<Sums, kRows>(args, row, keys, parts, part);
    }
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 products = to_float(as<I32>(join_lanes<add_lanes, kLanes, kTileKeys>(parts[r])));
      store(args.scores.row(row + r) + first,
            products * load<F32>(key_scales) * args.query_factors[row + r]);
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

// For `sweep_rows`. A tile takes all the keys and features, so it has no use for panels.
template <typename Sums>
struct InPlaceKernel {
  template <int kRows, int kPanels>
  static void run(const InPlaceScoreArgs& args, int64_t row, int64_t /*panel*/) {
    score_rows<Sums, kRows>(args, row);
  }
  template <int kRows, int kPanels>
  static void run(const InPlaceMixArgs& args, int64_t row, int64_t /*panel*/) {
    mix_rows<Sums, kRows>(args, row);
  }
};

template <typename Sums, int kRows>
void score_in_place(const InPlaceScoreArgs& args) {
  sweep_rows<InPlaceKernel<Sums>, kRows, 1>(args, 0, args.queries.rows, 0);
}

template <typename Sums, int kRows>
void mix_in_place(const InPlaceMixArgs& args) {
  sweep_rows<InPlaceKernel<Sums>, kRows, 1>(args, 0, args.sums.rows, 0);
}

FLP_END_SET_CODE
