// The kernels, and the table that a set exports.
#pragma once

// clang-format off: each builds on those above it.
#include "kernels/generic/sweep.h"
#include "kernels/generic/quantize.h"
#include "kernels/generic/int8.h"
#include "kernels/generic/bands.h"
#include "kernels/generic/int16_sums.h"
#include "kernels/generic/outliers.h"
#include "kernels/generic/sparse.h"
#include "kernels/generic/sparse_rows.h"
#include "kernels/generic/sparse_bundle.h"
#include "kernels/generic/floating.h"
#include "kernels/generic/half_sums.h"
#include "kernels/generic/tensor_core.h"
#include "kernels/generic/finish.h"
// clang-format on

namespace fakelowp {
namespace {

consteval KernelSet make_kernel_set(const char* name) {
  return {
      .name = name,
      .measure_row = measure_row,
      .quantize_bytes = quantize_bytes,
      .quantize_words = quantize_words,
      .quantize_bands = quantize_bands,
      .bytes = kByteEncoding,
      .multiply_bytes = multiply_int8<QuadKernel<uint8_t>>,
      .multiply_words = multiply_int8<QuadKernel<int16_t>>,
      .multiply_bands = multiply_int8<BandKernel>,
      .multiply_pairs = multiply_int8<SaturatingKernel>,
      .multiply_outliers = multiply_outliers,
      .band_panels = kBandShape.panels,
      .sparse_rows = sparse_rows,
      .sparse_bundle = sparse_bundle,
      .make_bundle = make_bundle,
      .bundle_rows = kBundleVectors * kLanes,
      .narrow = {correct<uint32_t>, rescale<uint32_t>},
      .wide = {correct<double>, rescale<double>},
      .add_to_wide = add_to_wide,
      .round_to_half = round_to_half,
      .store_halves = store_halves,
      .multiply_floats = {multiply_panels<FusedArithmetic<Dtype::kFloat32>>,
                          multiply_panels<FusedArithmetic<Dtype::kFloat16>>,
                          multiply_panels<FusedArithmetic<Dtype::kBFloat16>>},
      .half_sums = {multiply_panels<HalfArithmetic<false>>, multiply_panels<HalfArithmetic<true>>},
      .bounded_half_sums = {multiply_panels<BoundedHalfArithmetic<false>>,
                            multiply_panels<BoundedHalfArithmetic<true>>},
      .multiply_tensor_core = multiply_tensor_core,
      .finish_floats = finish_floats,
  };
}

}  // namespace
}  // namespace fakelowp
