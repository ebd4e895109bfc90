// The integer kernels, compiled for the set that includes this.
#pragma once

#include <cstdint>

#include "kernels/generic/bands.h"
#include "kernels/generic/int16_sums.h"
#include "kernels/generic/int8.h"
#include "kernels/generic/outliers.h"
#include "kernels/generic/quantize.h"
#include "kernels/generic/sparse_bundle.h"
#include "kernels/generic/sparse_rows.h"
#include "kernels/kernel_set.h"

namespace fakelowp {
namespace {

template <typename Set>
IntegerKernels integer_kernels() {
  return {
      .bytes = byte_encoding(),
      .measure_row = measure_row,
      .quantize_bytes = quantize_bytes,
      .quantize_words = quantize_words,
      .quantize_bands = quantize_bands,
      .multiply_bytes = {multiply_int8<QuadKernel<uint8_t, Set::kBytes.tile>>, Set::kBytes},
      .multiply_words = {multiply_int8<QuadKernel<int16_t, Set::kWords.tile>>, Set::kWords},
      .multiply_bands = {multiply_int8<BandKernel<Set::kBands.tile>>, Set::kBands},
      .multiply_saturating = {multiply_int8<SaturatingKernel<Set::kPairs.tile>>, Set::kPairs},
      .multiply_outliers = multiply_outliers,
      .sparse_rows = sparse_rows,
      .sparse_bundle = sparse_bundle<Set::kSparseAccumulators>,
      .make_bundle = make_bundle,
      .bundle_rows = kBundleVectors * kLanes,
      .sparse_products_per_cycle = Set::kSparseProductsPerCycle,
  };
}

}  // namespace
}  // namespace fakelowp
