#include "drivers/integer_results.h"

#include "base/error.h"
#include "base/narrow_float.h"

namespace fakelowp {
namespace {

int32_t to_int32(uint32_t sum) { return static_cast<int32_t>(sum); }

int32_t to_int32(double sum) {
  require(sum >= INT32_MIN && sum <= INT32_MAX, "a sum is ", static_cast<int64_t>(sum),
          ", which does not fit the int32 output");
  return static_cast<int32_t>(sum);
}

template <typename Sum>
void write_sums(Sheet<Sum> sums, Range rows, Range outputs, const Output& y) {
  for (int64_t row = 0; row < sums.rows; ++row) {
    auto* target = static_cast<int32_t*>(y.address(rows.begin + row, outputs.begin));
    for (int64_t n = 0; n < sums.columns; ++n) target[n] = to_int32(sums.row(row)[n]);
  }
}

// ReLU has been applied, which is the same as raising the lower bound to the zero point.
void requantize(Sheet<float> results, Range rows, Range outputs, const IntegerCall& call) {
  const float scale = call.y_quantization.scale;
  const int32_t zero_point = call.y_quantization.zero_point;
  const auto low = static_cast<float>(-zero_point);
  const auto high = static_cast<float>(UINT8_MAX - zero_point);
  for (int64_t row = 0; row < results.rows; ++row) {
    auto* target = static_cast<uint8_t*>(call.y.address(rows.begin + row, outputs.begin));
    const float* source = results.row(row);
    for (int64_t n = 0; n < results.columns; ++n) {
      const float level = std::min(high, std::max(low, source[n] / scale));  // NaN gives `low`
      target[n] = static_cast<int32_t>(round_to_integer(level)) + zero_point;
    }
  }
}

}  // namespace

bool sums_fit_32_bits(const IntegerCall& call, uint32_t largest_row_norm) {
  const int64_t largest_input = is_8_bit(row_form(call)) ? UINT8_MAX : INT16_MAX;
  // Saturation can lose as much as the products of the raw bytes.
  const int64_t lost = call.spill > 0 ? call.x.columns * UINT8_MAX * 128 : 0;
  return largest_input * largest_row_norm + lost <= INT32_MAX;
}

IntegerResults::IntegerResults(const KernelSet& kernels, const IntegerCall& call,
                               const OutputTables& tables, Options options, Scratch& scratch)
    : kernels_(kernels),
      call_(call),
      tables_(tables),
      options_(options),
      sums_{.data = scratch.take<uint32_t>(options.rows * options.columns),
            .stride = options.columns},
      totals_{.data = scratch.take<double>(options.wide ? options.rows * options.columns : 0)},
      bias_(scratch.take<float>(options.columns)),
      staging_(scratch.take<float>(options.rows * options.columns)) {
  // Adding -0 changes nothing, not even a zero's sign.
  std::fill_n(bias_, options.columns, -0.0F);
}

void IntegerResults::select_outputs(Range outputs) {
  outputs_ = outputs;
  sums_.columns = totals_.columns = outputs.size();
  totals_.stride = round_up(outputs.size(), kPanelWidth);
  if (call_.bias.present()) read_floats(call_.bias, {0, 1}, outputs, bias_, 0);
}

Sheet<uint32_t> IntegerResults::start(int64_t rows) {
  sums_.rows = totals_.rows = rows;
  if (options_.wide) std::fill_n(totals_.data, rows * totals_.stride, 0.0);
  return sums_;
}

void IntegerResults::add_run() {
  if (options_.wide) kernels_.add_to_wide(sums_, totals_);
}

void IntegerResults::finish(const QuantizedRows& x, int64_t first, Range rows,
                            const int64_t* row_sums) {
  const auto table_if = [this](bool needed, const UnalignedArray<int32_t>& table) {
    return needed ? table.address(outputs_.begin) : nullptr;
  };
  const Correction correction{
      .shifts = x.shifts() + first,
      .weight_sums = table_if(is_8_bit(x.form()), tables_.sums),
      .negative_sums = table_if(x.form() == RowForm::kBytes && kernels_.bytes.adds_negative_weights,
                                tables_.negative_sums),
      .row_sums = row_sums,
      .zero_points = table_if(row_sums != nullptr, tables_.zero_points),
  };
  const Rescale rescale{
      .row_scales = x.scales() + first,
      .row_magnitudes = x.magnitudes() + first,
      .weight_scales = tables_.scales.address(outputs_.begin),
      .bias = bias_,
      .relu = call_.relu,
      .y = staging_,
      .y_stride = options_.columns,
  };
  if (options_.wide) return finish(kernels_.wide, totals_, correction, rescale, rows);
  finish(kernels_.narrow, sums_, correction, rescale, rows);
}

template <typename Sum>
void IntegerResults::finish(const FinishKernels<Sum>& kernels, Sheet<Sum> sums,
                            const Correction& correction, Rescale rescale, Range rows) {
  const Output& y = call_.y;
  if (correction.weight_sums != nullptr || correction.zero_points != nullptr) {
    kernels.correct(sums, correction);
  }
  if (y.dtype == Dtype::kInt32) return write_sums(sums, rows, outputs_, y);
  if (y.dtype == Dtype::kFloat32) {
    rescale.y = static_cast<float*>(y.address(rows.begin, outputs_.begin));
    rescale.y_stride = y.columns;
    return kernels.rescale(sums, rescale);
  }
  kernels.rescale(sums, rescale);
  if (y.dtype == Dtype::kUInt8) {
    return requantize({staging_, sums.rows, sums.columns, options_.columns}, rows, outputs_, call_);
  }
  write_floats(staging_, options_.columns, rows, outputs_, y);
}

}  // namespace fakelowp
