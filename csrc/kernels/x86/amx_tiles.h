// Rotated products on the matrix unit. Sixteen lines of a panel are just what it takes as a matrix
// of weights, so nothing is packed anew, and its sums are those of every other set.
//
// A tile is two strips of up to 16 rows by two panels, which fills the eight registers:
//
//                    | 6: weights | 7: weights |
//     | 4: x, upper  | 0: sums    | 1: sums    |
//     | 5: x, lower  | 2: sums    | 3: sums    |
//
// The unit works beside the vector pipes. So while it sums one tile, they scale the one before.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/generic/int8_tiles.h"
#include "kernels/integer_arguments.h"
#include "kernels/simd/amx.h"
#include "kernels/simd/primitives.h"

FLP_BEGIN_SET_CODE

using TileSums = U32[2 * kMatrixRows][2];

// A tile's sums, on their way from the matrix unit to the results.
class WaitingSums {
 public:
  WaitingSums() = default;
  FLP_INLINE WaitingSums(const U32 (*sums)[2], Range rows, Range panels)
      : sums_(sums), rows_(rows), panels_(panels) {}

  // Stores at least the next `count` rows, if there are so many.
  FLP_INLINE void store_rows(const ScaledArgs& args, int64_t count) {
    const int64_t end = std::min(rows_.begin + count, rows_.end);
    while (rows_.begin < end && rows_.size() >= kRowsAtOnce) store_next<kRowsAtOnce>(args);
    while (rows_.begin < end) store_next<1>(args);
  }

 private:
  static constexpr int kRowsAtOnce = 4;

  template <int kRows>
  FLP_INLINE void store_next(const ScaledArgs& args) {
    for (int64_t p = 0; p < panels_.size(); ++p) {
      U32 column[kRows];
      FLP_UNROLL for (int r = 0; r < kRows; ++r) column[r] = sums_[r][p];
      scale_and_store(args, column, rows_.begin, (panels_.begin + p) * kPanelWidth);
    }
    rows_.begin += kRows;
    sums_ += kRows;
  }

  const U32 (*sums_)[2] = nullptr;
  Range rows_;  // that are still to be stored
  Range panels_;
};

class AmxSweep {
 public:
  FLP_INLINE AmxSweep(const ScaledArgs& args, TileSums (&sums)[2])
      : args_(args),
        product_(args.product),
        strips_(ceil_div(product_.sums.rows, kMatrixRows)),
        height_(ceil_div(product_.sums.rows, strips_)),
        step_depth_(product_.bands % 2 == 0 ? 2 * kBandDepth : kBandDepth),
        steps_(product_.bands * kBandDepth / step_depth_),
        panel_bytes_(product_.bands * kBandQuads * kQuadBytes),
        rows_stored_each_step_(ceil_div(2 * height_, steps_ + 1)),
        sums_(sums) {}

  FLP_INLINE void run() {
    const MatrixUnit unit(shapes());
    const int64_t panels = ceil_div(product_.sums.columns, kPanelWidth);
    for (int64_t panel = 0; panel + 2 <= panels; panel += 2) sweep_rows<2>(panel);
    if (panels % 2 == 1) sweep_rows<1>(panels - 1);
    waiting_.store_rows(args_, 2 * height_);
  }

 private:
  FLP_INLINE MatrixShapes shapes() const {
    MatrixShapes shapes;
    for (int index = 0; index < 8; ++index) {
      shapes.rows[index] = index < 6 ? height_ : step_depth_ / kQuad;
      shapes.row_bytes[index] = index == 4 || index == 5 ? step_depth_ : kMatrixRowBytes;
    }
    return shapes;
  }

  // All strips have one height, so the last may overlap the one before it.
  FLP_INLINE int64_t first_row(int64_t strip) const {
    return std::min(strip * height_, product_.sums.rows - height_);
  }

  template <int kPanels>
  FLP_INLINE void sweep_rows(int64_t panel) {
    // Between them, the tiles of these panels fetch the next ones. Four-bit codes are half as long.
    const bool is_expanded = product_.upcoming != 0;
    ahead_ = panel * panel_bytes_ + (is_expanded ? product_.upcoming : kPanels * panel_bytes_);
    lines_each_step_ = ceil_div((is_expanded ? 1 : 2) * step_depth_ / kQuad, ceil_div(strips_, 2));
    // Near the end of the weight, there are fewer lines left to fetch.
    const int64_t lines_left = std::max<int64_t>(product_.fetch_limit - ahead_, 0) / kQuadBytes;
    const int64_t all_steps = std::max<int64_t>(ceil_div(strips_, 2) * steps_, 1);
    lines_each_step_ = std::min(lines_each_step_, lines_left / all_steps);
    for (int64_t strip = 0; strip + 2 <= strips_; strip += 2) tile<2, kPanels>(strip, panel);
    if (strips_ % 2 == 1) tile<1, kPanels>(strips_ - 1, panel);
  }

  template <int kStrips, int kPanels>
  FLP_INLINE void tile(int64_t strip, int64_t panel) {
    const int64_t upper = first_row(strip);
    const int64_t drop = first_row(strip + kStrips - 1) - upper;
    const int64_t stride = product_.x_stride;
    const uint8_t* x = product_.x + upper * stride;
    const uint8_t* weights = product_.weights + panel * panel_bytes_;
    clear_matrix<0>(), clear_matrix<1>(), clear_matrix<2>(), clear_matrix<3>();
    for (int64_t step = 0; step < steps_; ++step) {
      stream_matrix<4>(x, stride);
      load_matrix<6>(weights, kQuadBytes);
      multiply_matrices<0, 4, 6>();
      if constexpr (kPanels == 2) {
        load_matrix<7>(weights + panel_bytes_, kQuadBytes);
        multiply_matrices<1, 4, 7>();
      }
      if constexpr (kStrips == 2) {
        stream_matrix<5>(x + drop * stride, stride);
        multiply_matrices<2, 5, 6>();
        if constexpr (kPanels == 2) multiply_matrices<3, 5, 7>();
      }
      x += step_depth_;
      weights += step_depth_ * kPanelWidth;
      for (int64_t line = 0; line < lines_each_step_; ++line, ahead_ += kQuadBytes) {
        prefetch<Into::kL2>(product_.weights, ahead_);
      }
      waiting_.store_rows(args_, rows_stored_each_step_);
    }
    TileSums& sums = sums_[++tiles_ % 2];
    constexpr int64_t kStride = sizeof(sums[0]);
    store_matrix<0>(&sums[0][0], kStride);
    if constexpr (kPanels == 2) store_matrix<1>(&sums[0][1], kStride);
    if constexpr (kStrips == 2) store_matrix<2>(&sums[drop][0], kStride);
    if constexpr (kStrips * kPanels == 4) store_matrix<3>(&sums[drop][1], kStride);
    // These sums take a while to reach memory. Meanwhile, finish the tile before.
    waiting_.store_rows(args_, 2 * height_);
    // No row is stored twice, since y may be its own addend.
    const Range rows{strip * height_, upper + drop + height_};
    waiting_ = {sums + (rows.begin - upper), rows, {panel, panel + kPanels}};
  }

  const ScaledArgs& args_;
  Int8Args product_;
  int64_t strips_;
  int64_t height_;
  int64_t step_depth_;
  int64_t steps_;
  int64_t panel_bytes_;
  int64_t rows_stored_each_step_;
  int64_t lines_each_step_ = 0;
  int64_t ahead_ = 0;    // the next line to fetch, from the first panel
  TileSums (&sums_)[2];  // which the tiles take in turn
  uint64_t tiles_ = 0;
  WaitingSums waiting_;
};

inline void multiply_on_matrix_unit(const ScaledArgs& args) {
  // Apart from the sweep, whose other members can then stay in registers.
  TileSums sums[2];
  AmxSweep(args, sums).run();
}

FLP_END_SET_CODE
