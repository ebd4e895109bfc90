// Rotated weights: the panels of format/int8.h, and the factors that go with the rotation.
//
// With four bits, a byte holds two codes for the values of quant/int4.h. So one line stands for two
// lines of an int8 panel, the first in its low halves and the second in its high ones:
//
//     line 0, high halves | 0.4 0.5 0.6 0.7 | 1.4 1.5 1.6 1.7 | ... | 15.4 15.5 15.6 15.7 |
//             low halves  | 0.0 0.1 0.2 0.3 | 1.0 1.1 1.2 1.3 | ... | 15.0 15.1 15.2 15.3 |
//
// A convolution's row may be several *taps*, one for each pixel of a patch. Each tap is then padded
// and rotated by itself, all with the same factors, so that a pixel is rotated once for all the
// patches that it lies in.
//
// A *centered* weight also has the floats of quant/centering.h.
#pragma once

#include "base/matrix.h"
#include "format/header.h"
#include "format/output_tables.h"
#include "quant/centering.h"
#include "runtime/threads.h"

namespace fakelowp {

struct RotatedFields {
  uint32_t largest_row_norm;
  uint32_t largest_octet_square;
  uint32_t further_taps;             // after the first
  std::array<uint8_t, 20> reserved;  // zeros; a reader refuses anything else
};

struct RotatedWeight {
  RotatedWeight(const Header& header, Packed packed);

  int64_t panels() const { return ceil_div(outputs, kPanelWidth); }
  int64_t panel_bytes() const { return depth * kPanelWidth / (is_int4 ? 2 : 1); }
  uint8_t* panel(int64_t index) const { return values.address(index * panel_bytes()); }

  // A view of some outputs, for multiplying. They start at a multiple of `cut()`.
  RotatedWeight part(Range some) const;
  static int64_t cut() { return kPanelWidth; }

  int64_t tap_depth() const { return depth / taps; }
  void check_has_one_tap() const;

  Properties describe() const;
  void unpack_row(int64_t output, float* row) const;
  void unpack(float* weight) const;

  RotatedFields fields;
  bool is_int4;
  bool is_centered;
  int64_t outputs;
  int64_t inputs;
  int64_t taps;
  int64_t depth;  // `inputs`, with each tap padded to whole runs
  OutputTables tables;
  // These four are absent unless it is centered.
  UnalignedArray<float> projections;  // with a panel of slack, as the tables have
  UnalignedArray<float> coefficients;
  UnalignedArray<float> direction;
  UnalignedArray<float> common_row;
  UnalignedArray<float> factors;
  UnalignedArray<int8_t> values;
  int64_t size;
};

// `kind` is kRotated, kCentered or kInt4. Without it, any but kCentered will do, since that needs a
// rotation of the input to itself and a plain epilogue.
RotatedWeight open_rotated(Packed packed, PackedKind kind);
RotatedWeight open_rotated(Packed packed);

// `integers` are the padded rows of a weight with this many inputs, rotated with `factors`.
// If they are longer than those, they are several taps.
void pack_rotated(const Threads& threads, PackedKind kind, int64_t inputs,
                  std::span<const float> factors, const QuantizedWeight& integers,
                  const Allocator& allocator);
void pack_centered(const Threads& threads, int64_t inputs, std::span<const float> factors,
                   const CenteredWeight& weight, const Allocator& allocator);

}  // namespace fakelowp
