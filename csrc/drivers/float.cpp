#include "drivers/float.h"

namespace fakelowp {
namespace {

class FusedSums final : public PanelScheme {
 public:
  explicit FusedSums(PanelKernel kernel) : kernel_(kernel) {}

 private:
  bool rounds_inputs() const override { return false; }
  Dtype convert_panels(float* /*panels*/, int64_t /*count*/) override { return Dtype::kFloat32; }
  void multiply(Sheet<float> /*x*/, Range /*k*/, const PanelArgs& args) override { kernel_(args); }

  PanelKernel kernel_;
};

}  // namespace

void float_linear(const Runtime& runtime, const PanelSource& weight, const Input& x,
                  const PanelProduct::Finish& finish, const Output& y) {
  const auto task = [&](Range rows, Range columns) {
    Scratch scratch;
    PanelProduct product(rows, columns, 0, scratch);
    FusedSums scheme(runtime.kernels.multiply_floats[static_cast<int>(weight.storage)]);
    product.for_each_slab([&] {
      product.add(x, weight, scheme);
      product.finish(runtime.kernels, finish, y);
    });
  };
  run_tasks(runtime, panel_work(x, weight, 1), std::cref(task));
}

}  // namespace fakelowp
