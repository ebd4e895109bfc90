// The kernels, and the table that a set exports.
#pragma once

// clang-format off: each builds on those above it.
#include "kernels/tiles/sweep.h"
#include "kernels/tiles/quantize.h"
#include "kernels/tiles/int8.h"
#include "kernels/tiles/bands.h"
#include "kernels/tiles/int16_sums.h"
#include "kernels/tiles/outliers.h"
#include "kernels/tiles/sparse.h"
#include "kernels/tiles/sparse_rows.h"
#include "kernels/tiles/sparse_tile.h"
#include "kernels/tiles/floating.h"
#include "kernels/tiles/half_sums.h"
#include "kernels/tiles/tensor_core.h"
#include "kernels/tiles/finish.h"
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
      .sparse_tile = sparse_tile,
      .make_sparse_tile = make_sparse_tile,
      .sparse_tile_rows = kSparseTileVectors * kLanes,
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
