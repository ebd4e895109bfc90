#include "drivers/tensor_core.h"

#include "base/error.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

using enum InputFormat;

// Floors of the largest exponent. The first is below every exponent.
constexpr int32_t kNoFloor = -300;
constexpr int32_t kNoSuchSums = 0;

struct Unit {
  std::string_view gpus;  // each followed by a space
  InputFormat inputs;
  int32_t products;
  int32_t fraction_bits;
  int32_t fp32_floor;
  int32_t fp16_floor;
};

// From Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores".
constexpr Unit kUnits[] = {
    {"V100 ", kFp16, 4, 23, kNoFloor, -19},
    {"A100 A2 Ada L40S ", kFp16, 8, 24, -132, -20},
    {"A100 A2 Ada L40S ", kBf16, 8, 24, -132, kNoSuchSums},
    {"A100 A2 Ada L40S ", kTf32, 4, 24, -132, kNoSuchSums},
    {"Ada L40S ", kE4M3, 16, 13, -132, -20},
    {"Ada L40S ", kE5M2, 16, 13, -132, -20},
    {"H100 H200 B200 ", kFp16, 16, 25, -133, -21},
    {"H100 H200 B200 ", kBf16, 16, 25, -133, kNoSuchSums},
    {"H100 H200 B200 ", kTf32, 8, 25, -133, kNoSuchSums},
    {"H100 H200 ", kE4M3, 32, 13, -133, kNoSuchSums},
    {"H100 H200 ", kE5M2, 32, 13, -133, kNoSuchSums},
};

bool is_listed(std::string_view gpu, std::string_view gpus) {
  for (; !gpus.empty(); gpus.remove_prefix(gpus.find(' ') + 1)) {
    if (gpus.substr(0, gpus.find(' ')) == gpu) return true;
  }
  return false;
}

std::string supported_combinations() {
  std::ostringstream text;
  for (const Unit& unit : kUnits) {
    text << "\n  " << unit.gpus << "with " << facts_of(unit.inputs).name << " inputs and fp32"
         << (unit.fp16_floor != kNoSuchSums ? " or fp16" : "") << " sums";
  }
  return text.str();
}

// The work on one slab of sums.
class Steps final : public PanelScheme {
 public:
  Steps(const KernelSet& kernels, const TensorCore& core, const PanelSource& weight,
        PanelProduct& product)
      : kernels_(kernels), core_(core), weight_(weight), product_(product) {}

  void run(const TensorCoreCall& call) {
    const Sheet<float> sums = product_.sums();
    if (call.c.present()) start_from(call.c, sums);
    if (weight_.packed != nullptr && weight_.packed->scales.bytes != nullptr) {
      scales_ = scratch_.take<float>(sums.rows);
      for (int64_t row = 0; row < sums.rows; ++row) {
        scales_[row] = fp8_row_scale(call.x, product_.rows().begin + row, core_.inputs);
      }
    }
    product_.add(call.x, weight_, *this);
    for (int64_t row = 0; row < sums.rows && scales_ != nullptr; ++row) {
      for (int64_t n = 0; n < sums.columns; ++n) {
        sums.row(row)[n] *= scales_[row] * weight_.packed->scales[product_.columns().begin + n];
      }
    }
    product_.store();
  }

 private:
  void start_from(const Input& c, Sheet<float> sums) const {
    read_floats(c, product_.rows(), product_.columns(), sums.data, sums.stride);
    if (core_.step.half_sums && core_.promote == 0)
      round_to_format(sums.data, sums.rows * sums.stride, kFp16);
  }

  void round_inputs(float* values, int64_t count) const {
    if (core_.inputs != kFp16) return round_to_format(values, count, core_.inputs);
    kernels_.floating.round_to_half(values, count, {});  // the same, by the processor's conversions
  }

  bool rounds_inputs() const override { return true; }

  Dtype convert_panels(float* panels, int64_t count) override {
    round_inputs(panels, count);
    return Dtype::kFloat32;
  }

  void multiply(Sheet<float> x, Range /*k*/, const PanelArgs& args) override {
    for (int64_t row = 0; row < x.rows; ++row) {
      float* values = x.row(row);
      if (scales_ != nullptr) {
        for (int64_t k = 0; k < x.columns; ++k) values[k] /= scales_[row];
      }
      round_inputs(values, x.columns);
    }
    Scratch scratch;
    kernels_.floating.multiply_tensor_core.run(
        {args, weight_.storage, core_.step, scratch.take<int16_t>(x.rows * x.stride)});
  }

  const KernelSet& kernels_;
  const TensorCore& core_;
  const PanelSource& weight_;
  PanelProduct& product_;
  Scratch scratch_;
  float* scales_ = nullptr;
};

}  // namespace

TensorCore find_tensor_core(std::string_view gpu, InputFormat inputs, bool half_sums,
                            int64_t promote) {
  for (const Unit& unit : kUnits) {
    const int32_t floor = half_sums ? unit.fp16_floor : unit.fp32_floor;
    if (unit.inputs != inputs || floor == kNoSuchSums || !is_listed(gpu, unit.gpus)) continue;
    require(promote >= 0 && promote % unit.products == 0, "promote is ", promote,
            ", expected 0 or a multiple of the ", unit.products, " products in a step");
    return {inputs,
            {unit.products, unit.fraction_bits, floor, half_sums, facts_of(inputs).min_exponent},
            promote};
  }
  fail("gpu '", gpu, "' with ", facts_of(inputs).name, " inputs and ", half_sums ? "fp16" : "fp32",
       " sums is not supported. These are:", supported_combinations());
}

void tensor_core_linear(const Cpu& cpu, const TensorCore& core, const PanelSource& weight,
                        const TensorCoreCall& call) {
  const Tuning tuning = cpu.kernels.floating.multiply_tensor_core.tuning;
  const auto task = [&](Range rows, Range columns) {
    Scratch scratch;
    PanelProduct product(cpu.kernels, rows, columns, tuning.tile, core.promote, call.epilogue,
                         scratch);
    product.for_each_slab([&] { Steps(cpu.kernels, core, weight, product).run(call); });
  };
  run_panel_tasks(cpu.threads, call.x, weight, tuning, std::cref(task));
}

}  // namespace fakelowp
