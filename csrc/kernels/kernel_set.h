// The table of kernels that each instruction set fills in, in four families. A set may take a
// whole family, or single kernels, from another.
//
// A kernel never allocates or starts threads, and gives the same bits in every set.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/matrix.h"
#include "kernels/attention_arguments.h"
#include "kernels/bag_arguments.h"
#include "kernels/floating_arguments.h"
#include "kernels/image_arguments.h"
#include "kernels/integer_arguments.h"
#include "kernels/matrix_view.h"
#include "kernels/row_arguments.h"
#include "kernels/store_arguments.h"
#include "kernels/tensor_core_step.h"
#include "kernels/tuning.h"
#include "kernels/winograd_arguments.h"

namespace fakelowp {

// These belong together because they must agree on `bytes`.
struct IntegerKernels {
  ByteEncoding bytes;

  // Quantizing an input row. `count` is a multiple of kBandDepth.
  RowExtent (*measure_row)(const float* x, int64_t count);
  void (*quantize_bytes)(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row);
  void (*quantize_words)(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row);
  void (*quantize_bands)(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row);
  RowExtent (*rotate_row)(const RotationArgs& args);    // and measures the result
  RowExtent (*rotate_quads)(const RotationArgs& args);  // likewise, in runs of kSparseRun

  // Dense products, one for each way to quantize.
  ProductKernel<Int8Args> multiply_bytes;
  ProductKernel<Int8Args> multiply_words;
  ProductKernel<Int8Args> multiply_bands;
  ProductKernel<Int8Args> multiply_saturating;  // with FBGEMM's saturating int16 sums
  void (*multiply_outliers)(const OutlierArgs& args);

  // `multiply_bytes` for rotated rows, with the results scaled and stored straight from registers.
  // If the set has `split_rows`, the rows of bytes have to pass through that first.
  ProductKernel<ScaledArgs> multiply_rotated;
  void (*split_rows)(MatrixView<uint8_t> rows, int tile_rows, uint32_t largest_octet_square);

  WinogradKernels winograd;  // null in most sets

  // For four-bit codes: `multiply_rotated` on one row that is not split, or int8 panels for more.
  void (*multiply_codes)(const ScaledArgs& args);
  void (*expand_codes)(const uint8_t* codes, int64_t bytes, uint8_t* weights);

  // Sparse products: row by row, or on a row panel of up to `row_panel_height` transposed rows.
  void (*sparse_rows)(const SparseArgs& args);
  void (*sparse_row_panel)(const SparseArgs& args);
  void (*make_row_panel)(const RowPanelSource& source, uint8_t* row_panel);
  int64_t row_panel_height;
  // Past so many rows, a row panel is faster, though its lanes are mostly empty.
  int64_t most_gathered_rows;
  double sparse_products_per_cycle;
};

// For contiguous rows whose length is a multiple of kPanelWidth.
struct HeadReader {
  void (*copy_rows)(const Input& rows, float factor, MatrixView<float> target);
  void (*make_panels)(const Input& rows, float* panels);
};

struct FloatingKernels {
  float (*round_to_half)(float* x, int64_t count, HalfRounding rounding);
  float (*store_halves)(const float* x, int64_t count, uint16_t* halves);

  // Chains of fused multiply-adds, for each way to store the weight.
  ProductKernel<PanelArgs> multiply_float32;
  ProductKernel<PanelArgs> multiply_float16;
  ProductKernel<PanelArgs> multiply_bfloat16;
  HalfSumKernels half_sums;
  HalfSumKernels bounded_half_sums;  // faster, but only where no sum can overflow
  ProductKernel<TensorCoreArgs> multiply_tensor_core;

  // Between the products of a transformer.
  void (*normalize)(const NormArgs& args);
  HeadReader head_readers[3];  // for float32, float16 and bfloat16, by their Dtype
  // Turns rows of whole panels of scores into weights, and gives the inverse of each row's sum.
  void (*attention_softmax)(MatrixView<float> scores, float* inverse_sums);
  // Stores each row times its factor. Returns whether it met a NaN.
  bool (*scale_rows)(MatrixView<const float> sums, const float* factors, float* const* targets);

  // For torch's operators under `exact()`.
  void (*evaluate)(Elementary function, const ElementaryArgs& args);
  // In place, on one row that is padded to whole panels with -inf.
  void (*softmax)(float* row, int64_t count, bool is_log);
  // sums[n] += x[row][n] for each row in turn, on at most kRunningSums columns.
  void (*add_floats)(MatrixView<const float> x, float* sums);
  void (*add_floats_to_doubles)(MatrixView<const float> x, double* sums);
  void (*add_doubles)(MatrixView<const double> x, double* sums);

  // For convolutions, pooling and embedding bags.
  void (*transpose)(MatrixView<const float> source, float* target, int64_t target_stride);
  CopyStrided copy_strided;
  void (*multiply_depthwise)(const DepthwiseArgs& args);
  // `sources` holds the pixel under each tap, for each row of y.
  void (*take_largest)(const float* const* sources, int64_t taps, MatrixView<float> y);
  void (*pool_rows)(const BagArgs& args);

  const ProductKernel<PanelArgs>& multiply_floats(Dtype storage) const {
    if (storage == Dtype::kFloat16) return multiply_float16;
    return storage == Dtype::kBFloat16 ? multiply_bfloat16 : multiply_float32;
  }
};

// Integer attention's steps, in order. Rows of scores are whole panels. Matrices come by
// reference: copying one that has just been written stalls, and a short sequence would notice.
struct AttentionKernels {
  void (*quantize[3])(const MatrixView<const float>& rows,
                      const MatrixView<uint8_t>& target);  // by HeadKind
  void (*make_key_panels)(const QuantizedHead& keys, PairPanels panels, float* scales);
  void (*make_value_panels)(const QuantizedHead& values, PairPanels panels);
  // Both steps at once, for keys of whole bands and values of whole panels. They also note each
  // row's scale, and need room for a whole last vector of those.
  void (*quantize_key_panels)(const MatrixView<const float>& keys, PairPanels panels,
                              float* scales);
  void (*quantize_value_panels)(const MatrixView<const float>& values, PairPanels panels,
                                float* scales);
  void (*score)(const ScoreArgs& args);
  void (*cap_scores)(MatrixView<float> scores, float factor);  // to tanh(score) * factor
  // Turns each row of scores into int16 weights, and gives the factor for the row's results.
  void (*attention_softmax)(const MatrixView<float>& scores, const float* value_scales,
                            float* factors);
  void (*mix)(const MixArgs& args);
  void (*store)(const MixedRows& args);
  void (*mix_and_store)(const WholeMixArgs& args);  // both at once, if one pass takes all keys
  // For a few queries, in place of the panels and their two products.
  void (*score_in_place)(const InPlaceScoreArgs& args);
  void (*mix_in_place)(const InPlaceMixArgs& args);
  double products_per_cycle;
};

// From sums to results.
struct StoreKernels {
  IntegerStoreKernels<uint32_t> narrow;
  IntegerStoreKernels<double> wide;
  void (*add_to_wide)(MatrixView<uint32_t> sums, MatrixView<double> totals);
  void (*store_floats)(MatrixView<float> sums, float factor, const StoreArgs& store);
  void (*finish)(const FinishArgs& args);
  // sums += factor * row, while the next call's sums are fetched.
  void (*add_multiple)(float* sums, float factor, const float* row, int64_t count,
                       const float* upcoming);
};

struct KernelSet {
  const char* name;
  IntegerKernels integer;
  FloatingKernels floating;
  StoreKernels store;
  AttentionKernels attention;
};

// The sets that this processor can run, slowest first.
std::span<const KernelSet> available_kernel_sets();

// The last of them, or the one that FAKELOWP_ISA names.
const KernelSet& active_kernel_set();

// Lets tests and benchmarks compare sets within one process.
void use_kernel_set(std::string_view name);

}  // namespace fakelowp
