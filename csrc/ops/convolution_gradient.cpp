// The gradient of `conv`, which passes straight through the rounding as a linear layer's does.
#include "ops/convolution_gradient.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution_backward.h>

#include "format/any_weight.h"
#include "ops/gradients.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

// The places of `conv`'s arguments.
enum : uint8_t { kX, kPacked, kBias, kKernelSize, kStride, kPadding, kDilation, kGroups };

Tensor image_gradient(const Tensor& grad, const Tensor& packed, c10::SymIntArrayRef x_shape,
                      Sizes kernel_size, Sizes stride, Sizes padding, Sizes dilation,
                      int64_t groups) {
  return named("_conv_gradient", [&] {
    const ForkSafeAten fork_safe;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
    const WeightShape shape = shape_of(view_packed(packed));
    require(groups > 0 && shape.rows >= groups && x_shape.size() == kernel_size.size() + 2,
            "the arguments do not fit the weight");
    at::DimVector by_tap(kernel_size);
    by_tap.push_back(-1);
    const Tensor wide = widened(grad);
    const int64_t each = shape.rows / groups;
    const int64_t channels = x_shape[1].expect_int() / groups;
    const int64_t most_rows = slice_rows(shape.columns);
    // A slice is some whole groups, or part of one.
    std::vector<Tensor> parts;
    for (const Range some : Pieces{{0, groups}, std::max<int64_t>(most_rows / each, 1)}) {
      at::DimVector part_shape(c10::asIntArrayRefUnchecked(x_shape));
      part_shape[1] = some.size() * channels;
      const Tensor blank = wide.new_empty({1}).expand(part_shape);
      Tensor sum;
      for (const Range rows : Pieces{{some.begin * each, some.end * each}, most_rows}) {
        const Tensor matrix = unpacked_slice(view_packed(packed), rows, wide);
        const Tensor term = std::get<0>(at::convolution_backward(
            wide.narrow(1, rows.begin, rows.size()), blank,
            matrix.unflatten(1, by_tap).movedim(-1, 1), std::nullopt, stride, padding, dilation,
            /*transposed=*/false, {0}, some.size(), {true, false, false}));
        sum = sum.defined() ? sum.add_(term) : term;
      }
      parts.push_back(sum);
    }
    return (parts.size() == 1 ? parts[0] : at::cat(parts, 1)).to(grad.scalar_type()).contiguous();
  });
}

struct ConvolutionGradient : torch::autograd::Function<ConvolutionGradient> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& bias,
                        const FinishedCall& call) {
    auto& data = context->saved_data;
    for (const size_t place : {kPacked, kKernelSize, kStride, kPadding, kDilation, kGroups}) {
      data[call.schema.arguments()[place].name()] = call.arguments[place];
    }
    data["x_shape"] = x.sym_sizes();
    data["has_bias"] = bias.has_value();
    return call.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto kImageGradient =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("fakelowp::_conv_gradient", "")
            .typed<Tensor(const Tensor&, const Tensor&, c10::SymIntArrayRef, Sizes, Sizes, Sizes,
                          Sizes, int64_t)>();
    const ForkSafeAten fork_safe;
    auto& data = context->saved_data;
    const Tensor& grad = grads[0];
    variable_list result(3);
    if (context->needs_input_grad(0)) {
      result[0] = kImageGradient.call(
          grad, data["packed"].toTensor(), data["x_shape"].toSymIntVector(),
          data["kernel_size"].toIntVector(), data["stride"].toIntVector(),
          data["padding"].toIntVector(), data["dilation"].toIntVector(), data["groups"].toInt());
    }
    if (data["has_bias"].toBool() && context->needs_input_grad(1)) {
      result[1] = grad.flatten(2).sum(at::IntArrayRef{0, 2}, false,
                                      at::promoteTypes(grad.scalar_type(), at::kFloat));
    }
    return result;
  }
};

void conv_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack* stack) {
  const BoxedCall call{&op, keys, stack};
  if (!wants_gradient(call.argument(kX)) && !wants_gradient(call.argument(kBias))) {
    return run_below_autograd(op, keys, stack);
  }
  const FinishedCall done(op, keys, stack);
  stack->emplace_back(
      with_gradient<ConvolutionGradient>(done.tensor(kX), done.optional_tensor(kBias), done));
}

}  // namespace

void add_convolution_gradient(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<conv_autograd_kernel>());
  define<image_gradient>(
      library,
      "_conv_gradient(Tensor grad, Tensor packed, SymInt[] x_shape, int[] kernel_size, "
      "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor");
}

}  // namespace fakelowp::ops
