// Tensor-core steps. Each takes two passes over its products: one in integers for the largest
// exponent, and one that scales each product to units of the last kept place and truncates it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/index.h"
#include "kernels/generic/floating.h"
#include "kernels/generic/half_sums.h"
#include "kernels/simd/primitives.h"
#include "kernels/tensor_core_step.h"

FLP_BEGIN_SET_CODE

// Chosen so that any sum with a zero's exponent stays below every real one, and any sum with an
// infinity's or NaN's above.
constexpr int32_t kZeroExponent = -1000;
constexpr int32_t kSpecialExponent = 2000;
constexpr int32_t kNoExponent = kZeroExponent - kSpecialExponent;  // for an odd count's spare half
// Within this of 0, nothing in a step overflows or underflows float32.
constexpr int32_t kSafeExponent = 90;
// The exponents of x carry float32's bias, so that a product's compares directly with a sum's bits.
constexpr int32_t kBias = 127;

FLP_INLINE I32 exponents_of(F32 values, int32_t least) {
  const I32 magnitude = magnitude_bits(values);
  const I32 finite = max((magnitude >> 23) - kBias, I32{} + least);
  return magnitude == 0 ? kZeroExponent : magnitude > 0x7F7FFFFF ? kSpecialExponent : finite;
}

FLP_INLINE F32 power_of_two(I32 biased) { return as<F32>(as<U32>(biased) << 23); }
FLP_INLINE F32 inverse_of_power(F32 power) { return as<F32>((2U * kBias << 23) - as<U32>(power)); }

// A step's weights for one panel, decoded once for all rows.
struct StepWeights {
  alignas(64) float values[kMostStepProducts][kPanelWidth];
  // Two products' exponents share a lane, which halves the pass that finds the largest.
  alignas(64) int16_t exponents[kMostStepProducts / 2][kPanelWidth][2];
  int64_t count;

  // Stores the values, and returns their exponents.
  template <Dtype kStorage>
  FLP_INLINE U32 decode_vector(const uint8_t* source, int64_t k, int n, int32_t least) {
    if (k == count) return as<U32>(I32{} + kNoExponent);
    const F32 w = load_stored<kStorage>(source + (k * kPanelWidth + n) * size_of(kStorage));
    store(&values[k][n], w);
    return as<U32>(exponents_of(w, least));
  }

  template <Dtype kStorage>
  FLP_INLINE void decode_as(const uint8_t* source, int32_t least) {
    for (int64_t k = 0; k < count; k += 2) {
      FLP_UNROLL for (int n = 0; n < kPanelWidth; n += kLanes) {
        const U32 first = decode_vector<kStorage>(source, k, n, least);
        const U32 second = decode_vector<kStorage>(source, k + 1, n, least);
        store(&exponents[k / 2][n], (first & 0xFFFFU) | second << 16);
      }
    }
  }

  void decode(Dtype storage, const uint8_t* source, int32_t least) {
    switch (storage) {
      case Dtype::kFloat16: return decode_as<Dtype::kFloat16>(source, least);
      case Dtype::kBFloat16: return decode_as<Dtype::kBFloat16>(source, least);
      case Dtype::kE4M3: return decode_as<Dtype::kE4M3>(source, least);
      case Dtype::kE5M2: return decode_as<Dtype::kE5M2>(source, least);
      default: return decode_as<Dtype::kFloat32>(source, least);
    }
  }
};

// The biased exponent that a step aligns to, given two of its products' in each lane, and C. An
// infinity or NaN in C needs no care, since its exponent is unsafe anyway.
FLP_INLINE I32 step_exponent(const TensorCoreStep& step, I16 pairs, F32 c) {
  const I32 of_products = as<I32>(max(pairs, as<I16>(as<U32>(pairs) << 16))) >> 16;
  const I32 of_c = max(magnitude_bits(c) >> 23, I32{} + (step.sum_min_exponent() + kBias));
  const I32 largest = magnitude_bits(c) != 0 ? max(of_products, of_c) : of_products;
  const I32 floored = max(largest, I32{} + (step.least_exponent + kBias));
  return largest > kZeroExponent / 2 ? floored : I32{} + kBias;  // zeros alone align to anything
}

// Rounds a step's sum, which is in units of 1 / gain.
FLP_INLINE F32 round_step(const TensorCoreStep& step, I32 sum, F32 gain) {
  const F32 truncated = to_float_toward_zero(sum);
  const auto bits = as<U32>(truncated);
  if (!step.half_sums) return as<F32>(bits & step.sum_mask()) * inverse_of_power(gain);
  const I32 inexact = truncate(truncated) != sum;
  return to_half(as<F32>(bits | as<U32>(inexact) >> 31) * inverse_of_power(gain));
}

// One step for kRows rows of one panel.
template <int kRows>
FLP_INLINE void add_step(const TensorCoreStep& step, const StepWeights& w, const float* x,
                         const int16_t* x_exponents, int64_t x_stride, float* sums,
                         int64_t stride) {
  // Each vector of the tile, by its row and first column.
  constexpr int kVectors = kRows * kPanelVectors;
  const auto row = [](int i) { return i / kPanelVectors; };
  const auto column = [](int i) { return i % kPanelVectors * kLanes; };

  I16 pairs[kVectors];
  FLP_UNROLL for (I16& pair : pairs) pair = I16{} + int16_t{kZeroExponent};
  for (int64_t k = 0; k < w.count; k += 2) {
    FLP_UNROLL for (int i = 0; i < kVectors; ++i) {
      const auto of_x = as<I16>(U32{} + load<uint32_t>(x_exponents + row(i) * x_stride + k));
      pairs[i] = max(pairs[i], of_x + load<I16>(&w.exponents[k / 2][column(i)]));
    }
  }
  U32 farthest = {};  // above the least safe exponent; one below that wraps around
  F32 gains[kVectors];
  FLP_UNROLL for (int i = 0; i < kVectors; ++i) {
    const F32 c = load<F32>(sums + row(i) * stride + column(i));
    const I32 exponent = step_exponent(step, pairs[i], c);
    farthest = max(farthest, as<U32>(exponent - (kBias - kSafeExponent)));
    gains[i] = power_of_two(2 * kBias + step.fraction_bits - exponent);
  }
  I32 unsafe = farthest > 2 * kSafeExponent;

  U32 units[kVectors] = {};
  for (int64_t k = 0; k < w.count; ++k) {
    FLP_UNROLL for (int i = 0; i < kVectors; ++i) {
      const F32 product = x[row(i) * x_stride + k] * load<F32>(&w.values[k][column(i)]);
      units[i] += as<U32>(truncate(product * gains[i]));
    }
  }

  F32 results[kVectors];
  FLP_UNROLL for (int i = 0; i < kVectors; ++i) {
    const auto c = as<U32>(truncate(load<F32>(sums + row(i) * stride + column(i)) * gains[i]));
    const U32 sum = units[i] + c;
    unsafe |= as<I32>((sum ^ units[i]) & (sum ^ c));  // it overflowed; the products alone cannot
    results[i] = round_step(step, as<I32>(sum), gains[i]);
  }
  if (!any_negative(unsafe)) [[likely]] {
    FLP_UNROLL for (int i = 0; i < kVectors; ++i) {
      store(sums + row(i) * stride + column(i), results[i]);
    }
    return;
  }
  for (int r = 0; r < kRows; ++r) {
    for (int n = 0; n < kPanelWidth; ++n) {
      float& sum = sums[r * stride + n];
      sum = exact_step(step, x + r * x_stride, &w.values[0][n], w.count, sum);
    }
  }
}

// Moves a panel of finished chunks onto the totals.
FLP_INLINE void promote(float* partials, float* totals, int64_t rows, int64_t stride) {
  for (int64_t place = 0; place < rows * stride; place += stride) {
    FLP_UNROLL for (int64_t n = place; n < place + kPanelWidth; n += kLanes) {
      store(totals + n, load<F32>(totals + n) + load<F32>(partials + n));
    }
  }
}

// `panels.totals` must hold real values: this kernel ignores `fresh`.
template <int kRows>
void multiply_tensor_core(const TensorCoreArgs& arguments) {
  const auto [args, storage, step, x_exponents] = arguments;  // copies, which stores cannot alias
  const int64_t rows = args.totals.rows;
  const int64_t stride = args.totals.stride;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = row * args.x_stride; at < row * args.x_stride + args.depth; at += kLanes) {
      const I32 exponents = exponents_of(load<F32>(args.x + at), step.input_min_exponent);
      store(x_exponents + at, __builtin_convertvector(exponents + kBias, Narrow));
    }
  }
  StepWeights w;
  for (int64_t column = 0; column < args.totals.columns; column += kPanelWidth) {
    const uint8_t* panel = args.weights + column / kPanelWidth * args.panel_bytes;
    float* sums = (args.chunk > 0 ? args.partials : args.totals.data) + column;
    int64_t position = args.chunk_position;
    for (const Range k : Pieces{{0, args.depth}, step.products}) {
      for (int64_t row = 0; row < rows && args.chunk > 0 && position == 0; ++row) {
        std::fill_n(sums + row * stride, kPanelWidth, 0.0F);
      }
      w.count = k.size();
      w.decode(storage, panel + k.begin * kPanelWidth * size_of(storage), step.input_min_exponent);
      for (int64_t row = 0; row < rows;) {
        const int64_t at = row * args.x_stride + k.begin;
        if (row + kRows <= rows) {
          add_step<kRows>(step, w, args.x + at, x_exponents + at, args.x_stride,
                          sums + row * stride, stride);
          row += kRows;
        } else {
          add_step<1>(step, w, args.x + at, x_exponents + at, args.x_stride, sums + row * stride,
                      stride);
          ++row;
        }
      }
      position += k.size();
      if (args.chunk > 0 && (position == args.chunk || (args.last && k.end == args.depth))) {
        promote(sums, args.totals.data + column, rows, stride);
        position = 0;
      }
    }
  }
}

FLP_END_SET_CODE
