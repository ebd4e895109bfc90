// Pools the rows of a bag, a few vectors of columns at a time, with their sums in registers.
//
// The rows lie anywhere in a table that no cache holds. So the time goes on waiting for them, and
// what counts is how many are on their way at once.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "format/table.h"
#include "kernels/bag_arguments.h"
#include "kernels/generic/floating.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

// A row, whose values are `level(...) * scale`. With four bits it has two halves.
template <RowStorage kStorage>
struct TableRow {
  static constexpr int kHalves = kStorage == RowStorage::kInt4 ? 2 : 1;

  static constexpr int64_t kColumnBytes =
      kStorage >= RowStorage::kInt8 ? 1 : size_of(static_cast<Dtype>(kStorage));

  // Its columns are counted from `first`.
  FLP_INLINE TableRow(const uint8_t* row, int64_t value_bytes, int64_t first)
      : values(row + first * kColumnBytes), grid(grid_at<kStorage>(row + value_bytes)) {
    hide(values);  // or GCC keeps an offset for each vector, on the stack
  }

  FLP_INLINE F32 level(int64_t column, int half) const {
    if constexpr (kStorage == RowStorage::kInt8) {
      return to_float(as<I32>(widen_bytes(values + column))) - grid.zero;
    } else if constexpr (kStorage == RowStorage::kInt4) {
      const U32 both = widen_bytes(values + column);
      return to_float(as<I32>(half == 0 ? both & 0xFU : both >> 4)) - grid.zero;
    } else {
      return load_stored<static_cast<Dtype>(kStorage)>(values + column * kColumnBytes);
    }
  }

  const uint8_t* values;
  RowGrid grid;
};

// Takes `kVectors` of each half's `width` columns, from `first` on.
template <RowStorage kStorage, bool kTakesMax, int kVectors>
FLP_INLINE void pool_columns(const BagArgs& args, int64_t first, int64_t width) {
  using Row = TableRow<kStorage>;
  const uint8_t* rows = args.table->values.bytes;
  const int64_t row_bytes = args.table->row_bytes;
  const int64_t value_bytes = args.table->value_bytes;
  const int64_t ahead = args.ahead;
  const int64_t last = std::ssize(args.indices) - 1;
  F32 sums[Row::kHalves][kVectors];
  for (auto& half : sums) std::fill_n(half, kVectors, splat(kTakesMax ? -INFINITY : 0.0F));
  int64_t count = 0;
  for (int64_t entry = args.entries.begin; entry < args.entries.end; ++entry) {
    if (first == 0) {
      const uint8_t* upcoming = rows + args.indices[std::min(entry + ahead, last)] * row_bytes;
      for (int64_t byte = 0; byte < row_bytes - 1; byte += 64) prefetch<Into::kL2>(upcoming, byte);
      prefetch<Into::kL2>(upcoming, row_bytes - 1);
    }
    if (args.indices[entry] == args.padding) continue;
    ++count;
    const Row row(rows + args.indices[entry] * row_bytes, value_bytes, first);
    const F32 factor =
        splat(args.weights != nullptr ? row.grid.scale * args.weights[entry] : row.grid.scale);
    FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
      FLP_UNROLL for (int half = 0; half < Row::kHalves; ++half) {
        const F32 level = row.level(v * kLanes, half);
        F32& sum = sums[half][v];
        if constexpr (kTakesMax) {
          const F32 value = level * factor;
          const I32 wins = (value > sum) | (magnitude_bits(value) > 0x7F800000);  // NaN does too
          sum = wins ? value : sum;
        } else {
          sum = fma(level, factor, sum);
        }
      }
    }
  }
  FLP_UNROLL for (int half = 0; half < Row::kHalves; ++half) {
    const int64_t end = std::min((half + 1) * width, args.table->inputs);
    FLP_UNROLL for (int v = 0; v < kVectors; ++v) {
      F32 result = count == 0 ? F32{} : sums[half][v];
      if (args.pooling == Pooling::kMean && count > 0) result /= static_cast<float>(count);
      const int64_t column = half * width + first + v * kLanes;
      if (column < end) store_first(args.y + column, result, end - column);
    }
  }
}

template <RowStorage kStorage, bool kTakesMax, int kVectors = 8 / TableRow<kStorage>::kHalves>
void pool_from(const BagArgs& args, int64_t first) {
  const int64_t width = ceil_div(args.table->inputs, TableRow<kStorage>::kHalves);
  for (; first + (kVectors - 1) * kLanes < width; first += kVectors * kLanes) {
    pool_columns<kStorage, kTakesMax, kVectors>(args, first, width);
  }
  if constexpr (kVectors > 1) {
    if (first < width) pool_from<kStorage, kTakesMax, kVectors / 2>(args, first);
  }
}

template <RowStorage kStorage>
void pool_stored(const BagArgs& args) {
  if (args.pooling == Pooling::kMax) return pool_from<kStorage, true>(args, 0);
  pool_from<kStorage, false>(args, 0);
}

inline void pool_rows(const BagArgs& args) {
  switch (args.table->fields.storage) {
    case RowStorage::kFloat32: return pool_stored<RowStorage::kFloat32>(args);
    case RowStorage::kFloat16: return pool_stored<RowStorage::kFloat16>(args);
    case RowStorage::kBFloat16: return pool_stored<RowStorage::kBFloat16>(args);
    case RowStorage::kInt8: return pool_stored<RowStorage::kInt8>(args);
    case RowStorage::kInt4: return pool_stored<RowStorage::kInt4>(args);
  }
}

FLP_END_SET_CODE
