// Caffe2's fp16 layer: one pass for x times the weight, and one for 1 times the bias.
#include "linear/fp16.h"

#include "base/narrow_float.h"
#include "linear/panel_product.h"

namespace fakelowp {
namespace {

class Fp16Pass final : public PanelScheme {
 public:
  // `bound` is the most that the block's sums can hold so far; it grows with each product.
  Fp16Pass(const KernelSet& kernels, const Fp16Options& options, bool clamp, float largest_weight,
           float& bound)
      : kernels_(kernels),
        options_(options),
        clamp_(clamp),
        largest_weight_(largest_weight),
        bound_(bound) {}

  PanelKernel prepare(Tile<float> x, Range k) override {
    float norm = 0;
    for (int64_t row = 0; row < x.rows; ++row) {
      norm = std::max(norm, kernels_.round_to_half(x.row(row), x.columns, {clamp_, options_.half_sums}));
    }
    if (!options_.half_sums) return kernels_.multiply_float16;
    // Each chunk starts from zero, and the kernels fold it into the total by conversions.
    if (options_.chunk > 0 && k.begin % options_.chunk == 0) bound_ = 0;
    // Rounding moves a sum by no more than the product that was added, hence twice its size, with
    // a margin for the other roundings. An infinity makes the bound inf or NaN, and fails the test.
    bound_ += 2.01F * norm * largest_weight_;
    const HalfSumKernels& sums = bound_ < kHalfMax ? kernels_.bounded_half_sums : kernels_.half_sums;
    return options_.chunk > 0 ? sums.chunked : sums.unchunked;
  }

 private:
  const KernelSet& kernels_;
  const Fp16Options& options_;
  bool clamp_;
  float largest_weight_;
  float& bound_;
};

class Fp16Task {
 public:
  Fp16Task(const KernelSet& kernels, const PanelWeight& weight, const Fp16Options& options, Range rows,
           Range columns)
      : kernels_(kernels),
        weight_(weight),
        options_(options),
        clamp_(weight.fields.clamp != 0),
        product_(rows, columns, options.chunk, scratch_),
        bias_(scratch_.take<float>(product_.most_columns())),
        bias_panels_(scratch_.take<uint16_t>(product_.most_columns())) {}

  void run(const Input& x, const Input& bias, const Output& y) {
    product_.for_each_block([&] {
      bound_ = 0;
      if (bias.present() && options_.bias_first) add_bias(bias);
      Fp16Pass pass(kernels_, options_, clamp_, weight_.fields.largest, bound_);
      product_.add(x, weight_, pass);
      end_pass();
      if (bias.present() && !options_.bias_first) add_bias(bias);
      product_.finish(kernels_, {.relu = options_.relu}, y);
    });
  }

 private:
  void add_bias(const Input& bias) {
    const int64_t count = round_up(product_.columns().size(), kPanelWidth);
    std::fill_n(bias_, count, 0.0F);
    read_block(bias, {0, 1}, product_.columns(), bias_, 0);
    const float norm = kernels_.round_to_half(bias_, count, {.clamp = clamp_});
    write_block(bias_, 0, {0, 1}, {0, count}, {bias_panels_, Dtype::kFloat16, count});
    static constexpr float kOne = 1;
    Fp16Pass pass(kernels_, options_, false, norm, bound_);
    product_.add({.data = &kOne, .columns = 1}, reinterpret_cast<const uint8_t*>(bias_panels_),
                 weight_.step_bytes(), pass);
    end_pass();
  }

  void end_pass() {
    if (options_.half_sums) return;
    const Tile<float> sums = product_.sums();
    for (int64_t row = 0; row < sums.rows; ++row) kernels_.round_to_half(sums.row(row), sums.columns, {});
  }

  const KernelSet& kernels_;
  const PanelWeight& weight_;
  const Fp16Options& options_;
  bool clamp_;
  float bound_ = 0;
  Scratch scratch_;
  PanelProduct product_;
  float* bias_;
  uint16_t* bias_panels_;
};

}  // namespace

void fp16_linear(const Runtime& runtime, const PanelWeight& weight, const Input& x, const Input& bias,
                 const Fp16Options& options, const Output& y) {
  const auto task = [&](Range rows, Range columns) {
    Fp16Task(runtime.kernels, weight, options, rows, columns).run(x, bias, y);
  };
  run_tasks(runtime, panel_work(x.rows, weight, options.half_sums ? 5 : 1), std::cref(task));
}

}  // namespace fakelowp
