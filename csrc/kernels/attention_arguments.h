// Arguments of integer attention's kernels.
//
// A quantized row is its codes and then its float32 scale. It has no alignment.
//
//     a query or a key    | int16 | int16 | ... a zero if their number is odd | scale |
//     a value             | uint8 | uint8 | ... each 128 more than it means   | scale |
//
// The codes of a query and of a key are vectors of limited length. By Cauchy and Schwarz, their
// product then fits 32 bits. Keys get the larger share, because many have a huge part in common.
// Softmax cancels a query's error on that part, but not a key's.
#pragma once

#include <cstdint>

#include "base/index.h"
#include "base/unaligned.h"
#include "format/header.h"
#include "kernels/matrix_view.h"

namespace fakelowp {

enum class HeadKind : uint8_t { kQueries, kKeys, kValues };

constexpr int kQueryLengthBits = 14;
constexpr int kKeyLengthBits = 17;
constexpr int64_t kMostHeadFeatures = 1 << 16;
constexpr int64_t kRowScaleBytes = sizeof(float);
constexpr int32_t kValueOffset = 128;
constexpr float kLargestValueCode = 127;
constexpr float kLargestWeightCode = 32767;
// So many products of a weight and a value fit 32 bits.
constexpr int64_t kKeysInNarrowSum = 512;

constexpr int64_t key_row_bytes(int64_t features) {
  return 2 * round_up(features, 2) + kRowScaleBytes;
}
constexpr int64_t value_row_bytes(int64_t features) { return features + kRowScaleBytes; }

// Its columns are a row's bytes.
using QuantizedHead = MatrixView<const uint8_t>;

inline float scale_of(QuantizedHead rows, int64_t row) {
  return read<float>(rows.row(row) + rows.columns - kRowScaleBytes);
}

// Like the panels of format/panels.h, with a pair of int16 in each lane.
struct PairPanels {
  uint32_t* data;
  int64_t stride;  // between panels

  PairPanels from_panel(int64_t panel) const { return {data + panel * stride, stride}; }
  PairPanels from_line(int64_t line) const { return {data + line * kPanelWidth, stride}; }
};

// Each row of `pairs` times each column of `panels`. A row's pairs need no alignment.
struct PairProduct {
  const uint8_t* pairs;
  int64_t row_bytes;
  int64_t depth;  // in pairs
  PairPanels panels;
};

// scores = product * key_scales[column] * query_factors[row]
struct ScoreArgs {
  PairProduct product;
  const float* key_scales;
  const float* query_factors;
  MatrixView<float> scores;
};

// sums += product, or if they are fresh, sums = product
struct MixArgs {
  PairProduct product;
  MatrixView<uint32_t> sums;
  bool fresh;
};

// targets[row] = product * factors[row], for whole panels of features.
struct WholeMixArgs {
  PairProduct product;
  int64_t rows;
  int64_t columns;
  const float* factors;
  float* const* targets;
};

// The same two products without panels. Scoring also notes the scale of each key's value.
struct InPlaceScoreArgs {
  QuantizedHead queries;
  const float* query_factors;
  QuantizedHead keys;
  QuantizedHead values;
  float* value_scales;
  MatrixView<float> scores;
};

struct InPlaceMixArgs {
  const uint8_t* weights;
  int64_t row_bytes;
  QuantizedHead values;
  MatrixView<uint32_t> sums;
};

// targets[row] = (sums + totals) * factors[row]
struct MixedRows {
  MatrixView<const uint32_t> sums;
  const double* totals;  // null, or with the stride of `sums`
  const float* factors;
  float* const* targets;
};

}  // namespace fakelowp
