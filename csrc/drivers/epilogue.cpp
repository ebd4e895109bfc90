#include "drivers/epilogue.h"

#include <algorithm>

#include "base/narrow_float.h"
#include "format/header.h"

namespace fakelowp {
namespace {

void quantize_results(const float* results, int64_t count, Quantization quantization,
                      uint8_t* target) {
  const auto low = static_cast<float>(-quantization.zero_point);
  const auto high = static_cast<float>(UINT8_MAX - quantization.zero_point);
  for (int64_t n = 0; n < count; ++n) {
    const float level =
        std::min(high, std::max(low, results[n] / quantization.scale));  // NaN is low
    target[n] = static_cast<int32_t>(round_to_integer(level)) + quantization.zero_point;
  }
}

}  // namespace

StoreStage::StoreStage(const StoreKernels& kernels, const Epilogue& epilogue, int64_t most_rows,
                       int64_t most_columns, Scratch& scratch)
    : kernels_(kernels),
      epilogue_(epilogue),
      is_plain_(epilogue.y.dtype == Dtype::kFloat32 && epilogue.function == Function::kIdentity),
      has_bias_(epilogue.bias.present() && epilogue.bias_factor != 0),
      stride_(round_up(most_columns, kPanelWidth)),
      bias_stride_(has_bias_ && epilogue.bias.row_stride != 0 ? stride_ : 0),
      bias_(scratch.take<float>((most_rows - 1) * bias_stride_ + stride_)),
      staging_(scratch.take<float>(most_rows * stride_)) {
  std::fill_n(bias_, (most_rows - 1) * bias_stride_ + stride_, -0.0F);
}

void StoreStage::load_bias(Range rows, Range columns) {
  if (bias_stride_ == 0) {
    if (columns == bias_columns_) return;
    bias_columns_ = columns;
    rows = {0, 1};
  }
  read_floats(epilogue_.bias, rows, columns, bias_, stride_);
  const float factor = epilogue_.bias_factor;
  for (int64_t row = 0; row < rows.size() && factor != 1; ++row) {
    for (int64_t n = 0; n < columns.size(); ++n) bias_[row * stride_ + n] *= factor;
  }
}

void StoreStage::finish(Range rows, Range columns) const {
  const Output& y = epilogue_.y;
  const Sheet<float> results{staging_, rows.size(), columns.size(), stride_};
  const Function function = epilogue_.function;
  if (y.dtype == Dtype::kFloat32) {
    auto* target = static_cast<float*>(y.address(rows.begin, columns.begin));
    return kernels_.finish({results, function, target, y.columns});
  }
  if (function != Function::kIdentity) kernels_.finish({results, function, staging_, stride_});
  if (y.dtype != Dtype::kUInt8) return write_floats(staging_, stride_, rows, columns, y);
  for (int64_t row = 0; row < rows.size(); ++row) {
    quantize_results(staging_ + row * stride_, columns.size(), epilogue_.y_quantization,
                     static_cast<uint8_t*>(y.address(rows.begin + row, columns.begin)));
  }
}

}  // namespace fakelowp
