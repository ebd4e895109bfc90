// The table of kernels that each instruction set fills in, and their arguments.
// A kernel never allocates or starts threads, and gives the same bits in every set.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/floating_arguments.h"
#include "kernels/integer_arguments.h"
#include "kernels/tensor_core_step.h"

namespace fakelowp {

struct KernelSet {
  const char* name;

  // Quantizing an input row. `count` is a multiple of kBandDepth.
  RowExtent (*measure_row)(const float* x, int64_t count);
  void (*quantize_bytes)(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row);
  void (*quantize_words)(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row);
  void (*quantize_bands)(const float* x, int64_t count, RowQuantizer quantizer, uint8_t* row);
  ByteEncoding bytes;

  // Dense integer products, one for each way to quantize.
  void (*multiply_bytes)(const Int8Args& args);
  void (*multiply_words)(const Int8Args& args);
  void (*multiply_bands)(const Int8Args& args);
  void (*multiply_pairs)(const Int8Args& args);  // with FBGEMM's saturating int16 sums
  void (*multiply_outliers)(const OutlierArgs& args);
  int64_t band_panels;  // in a register tile of `multiply_bands`

  // Sparse products: row by row, or on a bundle of up to `bundle_rows` transposed rows.
  void (*sparse_rows)(const SparseArgs& args);
  void (*sparse_bundle)(const SparseArgs& args);
  void (*make_bundle)(const BundleSource& source, uint8_t* bundle);
  int64_t bundle_rows;

  // From integer sums to results.
  FinishKernels<uint32_t> narrow;
  FinishKernels<double> wide;
  void (*add_to_wide)(Sheet<uint32_t> sums, Sheet<double> totals);

  // Floating-point products.
  float (*round_to_half)(float* x, int64_t count, HalfRounding rounding);
  float (*store_halves)(const float* x, int64_t count, uint16_t* halves);
  std::array<PanelKernel, 3> multiply_floats;  // by the weight's Dtype
  HalfSumKernels half_sums;
  HalfSumKernels bounded_half_sums;  // faster, but only where no sum can overflow
  void (*multiply_tensor_core)(const TensorCoreArgs& args);
  void (*finish_floats)(Sheet<float> sums, const FloatFinish& finish);
};

// The sets that this processor can run, slowest first.
std::vector<const KernelSet*> available_kernel_sets();

// The last of them, or the one that FAKELOWP_ISA names.
const KernelSet& active_kernel_set();

// Lets tests and benchmarks compare sets within one process.
void use_kernel_set(std::string_view name);

}  // namespace fakelowp
