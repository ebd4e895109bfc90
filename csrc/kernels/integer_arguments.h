// Arguments of the int8 and sparse kernels. Their 32-bit sums wrap; the drivers pick ranges of k
// over which the true sum fits.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/index.h"
#include "format/int8.h"
#include "format/sparse.h"
#include "kernels/matrix_view.h"
#include "kernels/store_arguments.h"
#include "quant/rotation.h"

namespace fakelowp {

// The smallest range that holds a row and 0.
struct RowExtent {
  float low;
  float high;

  bool is_finite() const { return std::isfinite(low) && std::isfinite(high); }
};

// level = rint(x * normalizer * gain) + zero_point. `normalizer` is a power of two that brings the
// row near 1, so that `gain` is finite for any row.
struct RowQuantizer {
  float normalizer;
  float gain;
  int32_t zero_point;
};

// rotated = (x * normalizer * factors) H. `count` is a multiple of kBandDepth.
struct RotationArgs {
  const float* x;
  int64_t count;
  float normalizer;
  const uint8_t* factors;
  float* rotated;
  const void* upcoming;  // the next row, which is fetched while this one keeps the core busy
  int64_t rows = 1;      // of `count` each, one after another, which share the factors
};

// Few processors multiply uint8 by int8 exactly, so a set's byte kernels take x ^ flip and compute
//   sum((x - flip) * w) + (adds_negative_weights ? sum(min(w, 0)) : 0).
// The driver corrects both from the weight's tables, along with the zero point.
struct ByteEncoding {
  uint8_t flip;
  bool adds_negative_weights;
};

// A row of words holds each quad as k0 k2 k1 k3, the order in which shifts widen int8 weights.
constexpr int64_t word_position(int64_t k) { return (k & ~3) | (k & 1) << 1 | (k & 2) >> 1; }

// A row in the "group" scheme stands for level * step + offset. It holds all its levels, a 32-bit
// step for each band, then a 16-bit offset for each band.
struct BandRow {
  int64_t bands;

  // Quantizers store whole vectors of steps and offsets.
  constexpr int64_t padded_bands() const { return round_up(bands, 16); }
  constexpr int64_t steps() const { return bands * kBandDepth; }
  constexpr int64_t offsets() const { return steps() + padded_bands() * 4; }
  constexpr int64_t bytes() const { return offsets() + padded_bands() * 2; }
};

struct Int8Args {
  const uint8_t* x;
  int64_t x_stride;
  // Of the first panel; the others follow as in Int8Weight.
  const uint8_t* weights;
  const uint8_t* band_sums;
  const uint8_t* pairings;
  int64_t bands;  // in a whole row
  Range k;        // whole bands, starting at an even one; for int16 sums, whole spills
  int64_t spill;
  // From `weights` to what is needed next, in bytes, unless that is the next panel.
  int64_t upcoming;
  int64_t fetch_limit;  // from `weights` to where prefetching should stop, in bytes
  MatrixView<uint32_t> sums;
};

// A product over all of K whose sums never reach memory: `product.sums` gives only its shape.
struct ScaledArgs {
  Int8Args product;
  const int32_t* shifts;  // flip - zero point, for each row
  const uint8_t* weight_sums;
  Scales scales;
  StoreArgs store;
  // The parts of each row of x and of the weight that lie along a centered weight's common row.
  const float* row_projections = nullptr;
  const uint8_t* weight_projections = nullptr;  // null if the weight is not centered
};

// A row of bytes after `split_rows`; x86/split_sums.h explains the parts.
struct SplitRow {
  struct Summary {
    uint32_t leftover_bytes;
    uint32_t bias;  // of all the leftovers
  };
  struct Leftover {
    uint32_t line;  // the offset of its quad's weights in a panel
    uint32_t quad;
  };

  int64_t inputs;

  constexpr int64_t biases() const { return inputs; }
  constexpr int64_t summary() const { return biases() + inputs / kOctetSpan * 4; }
  constexpr int64_t leftovers() const { return summary() + sizeof(Summary); }
  // With room for two leftovers from each quad, and for eight more, which are stored at a time.
  constexpr int64_t bytes() const {
    return leftovers() + (2 * inputs / kQuad + 8) * sizeof(Leftover);
  }
};

constexpr int64_t kOutlierRowPanelHeight = 32;

struct OutlierArgs {
  const Int8Weight* weight;
  int64_t first_output;
  Range entries;     // of each output's outliers
  const int16_t* x;  // [k][kOutlierRowPanelHeight], with one spare k
  bool add;          // to `sums`, rather than replacing them
  MatrixView<uint32_t> sums;
};

struct RowPanelSource {
  const uint8_t* x;
  int64_t stride;  // rows may be read 64 bytes at a time
  int64_t rows;
  int64_t quads;
};

struct SparseArgs {
  const SparseWeight* weight;
  int64_t first_output;  // of a window
  Range steps;
  // `sparse_rows` takes rows of at least kMinSparseRowBytes; `sparse_row_panel` takes a row panel.
  const uint8_t* x;
  int64_t x_stride;
  // x has room for quad_mask + 1 quads, a power of two: no index can lead outside it.
  uint32_t quad_mask;
  const int32_t* shifts;  // flip - zero point, for each row of a whole row panel
  uint32_t* by_output;    // scratch for a window of whole row panels
  MatrixView<uint32_t> sums;
};

// `sparse_rows` takes 1x4 blocks, and blocks of this many outputs.
constexpr int64_t kRowKernelHeight = 8;

// With room for every 8-bit index in a row panel, and every 16-bit one in a row, those need no
// mask.
constexpr int64_t kMinSparseQuads = 1 << 8;
constexpr int64_t kMinSparseRowBytes = kQuad << 16;

}  // namespace fakelowp
