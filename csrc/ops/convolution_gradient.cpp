// The gradient of `conv`, which passes straight through the rounding as a linear layer's does.
#include "ops/convolution_gradient.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution_backward.h>
#include <torch/csrc/autograd/custom_function.h>

#include "format/any_weight.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Sizes = at::IntArrayRef;

// The places of `conv`'s arguments.
enum : uint8_t { kX, kPacked, kBias, kKernelSize, kStride, kPadding, kDilation, kGroups };

Tensor image_gradient(const Tensor& grad, const Tensor& packed, c10::SymIntArrayRef x_shape,
                      Sizes kernel_size, Sizes stride, Sizes padding, Sizes dilation,
                      int64_t groups) {
  return named("_conv_gradient", [&] {
    const ForkSafeAten fork_safe;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
    const WeightShape shape = shape_of(view_packed(packed));
    const Tensor matrix = empty({shape.rows, shape.columns}, at::kFloat);
    unpack(view_packed(packed), matrix.mutable_data_ptr<float>());
    at::DimVector by_tap(kernel_size);
    by_tap.push_back(-1);
    const Tensor wide = grad.to(at::promoteTypes(grad.scalar_type(), at::kFloat));
    const Tensor weight = matrix.unflatten(1, by_tap).movedim(-1, 1).to(wide.scalar_type());
    const Tensor blank = wide.new_empty({1}).expand_symint(x_shape);
    const auto gradients =
        at::convolution_backward(wide, blank, weight, std::nullopt, stride, padding, dilation,
                                 /*transposed=*/false, {0}, groups, {true, false, false});
    return std::get<0>(gradients).to(grad.scalar_type()).contiguous();
  });
}

struct ConvolutionGradient : torch::autograd::Function<ConvolutionGradient> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& bias,
                        const BoxedCall& call) {
    auto& data = context->saved_data;
    for (const size_t place : {kPacked, kKernelSize, kStride, kPadding, kDilation, kGroups}) {
      data[call.op->schema().arguments()[place].name()] = call.argument(place);
    }
    data["x_shape"] = x.sym_sizes();
    data["has_bias"] = bias.has_value();
    run_below_autograd(*call.op, call.keys, call.stack);
    return torch::jit::pop(*call.stack).toTensor();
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
      result[1] =
          grad.flatten(2).sum({0, 2}, false, at::promoteTypes(grad.scalar_type(), at::kFloat));
    }
    return result;
  }
};

void autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const BoxedCall call{&op, keys, stack};
  if (!wants_gradient(call.argument(kX)) && !wants_gradient(call.argument(kBias))) {
    return run_below_autograd(op, keys, stack);
  }
  const Tensor x = call.argument(kX).toTensor();
  const OptionalTensor bias = call.argument(kBias).toOptional<Tensor>();
  stack->emplace_back(ConvolutionGradient::apply(x, bias, call));
}

}  // namespace

void add_convolution_gradient(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<autograd_kernel>());
  define<image_gradient>(
      library,
      "_conv_gradient(Tensor grad, Tensor packed, SymInt[] x_shape, int[] kernel_size, "
      "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor");
}

}  // namespace fakelowp::ops
