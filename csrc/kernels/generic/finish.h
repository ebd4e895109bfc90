// From sums to results: zero points, scales, bias and ReLU.
#pragma once

namespace fakelowp {
namespace {

void add_to_wide(Sheet<uint32_t> sums, Sheet<double> totals) {
  const int64_t columns = round_up(sums.columns, kPanelWidth);
  for (int64_t row = 0; row < sums.rows; ++row) {
    const uint32_t* source = sums.row(row);
    double* target = totals.row(row);
    for (int64_t n = 0; n < columns; ++n) target[n] += static_cast<int32_t>(source[n]);
  }
}

// sums += factor * table
template <typename Sum>
FLP_INLINE void add_multiple(Sum* __restrict sums, int64_t count, int64_t factor,
                             const uint8_t* table) {
  for (int64_t first = 0; first < count; first += kPanelWidth) {
    for (int64_t n = first; n < first + kPanelWidth; ++n) {
      sums[n] += static_cast<Sum>(factor) * static_cast<Sum>(load<int32_t>(table + 4 * n));
    }
  }
}

template <typename Sum>
void correct(Sheet<Sum> sums, const Correction& terms) {
  for (int64_t row = 0; row < sums.rows; ++row) {
    Sum* line = sums.row(row);
    if (terms.weight_sums) add_multiple(line, sums.columns, terms.shifts[row], terms.weight_sums);
    if (terms.negative_sums) add_multiple(line, sums.columns, -1, terms.negative_sums);
    if (terms.zero_points)
      add_multiple(line, sums.columns, -terms.row_sums[row], terms.zero_points);
  }
}

FLP_INLINE F32 load_as_floats(const uint32_t* sums) { return to_float(load<I32>(sums)); }

FLP_INLINE F32 load_as_floats(const double* sums) {
  using Wide = double __attribute__((vector_size(2 * kVectorBytes)));
  Wide wide;
  std::memcpy(&wide, sums, sizeof wide);
  return __builtin_convertvector(wide, F32);
}

template <typename Sum>
void rescale(Sheet<Sum> sums, const Rescale& arguments) {
  const Rescale terms = arguments;  // a copy, which the stores to y cannot alias
  for (int64_t row = 0; row < sums.rows; ++row) {
    const float row_scale = terms.row_scales[row];
    const float row_magnitude = terms.row_magnitudes[row];
    for (int64_t n = 0; n < sums.columns; n += kLanes) {
      const F32 scale = row_scale * load<F32>(terms.weight_scales + 4 * n);
      const F32 y =
          load_as_floats(sums.row(row) + n) * scale * row_magnitude + load<F32>(terms.bias + n);
      store_first(terms.y + row * terms.y_stride + n, terms.relu ? relu(y) : y, sums.columns - n);
    }
  }
}

void finish_floats(Sheet<float> sums, const FloatFinish& arguments) {
  const FloatFinish terms = arguments;  // a copy, which the stores to y cannot alias
  for (int64_t row = 0; row < sums.rows; ++row) {
    for (int64_t n = 0; n < sums.columns; n += kLanes) {
      F32 y = terms.alpha * load<F32>(sums.row(row) + n);
      if (terms.bias.data != nullptr) y += terms.beta * load<F32>(terms.bias.row(row) + n);
      store_first(terms.y + row * terms.y_stride + n, terms.relu ? relu(y) : y, sums.columns - n);
    }
  }
}

}  // namespace
}  // namespace fakelowp
