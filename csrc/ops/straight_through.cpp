#include "ops/straight_through.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>

#include "format/any_weight.h"
#include "ops/gradients.h"
#include "ops/matmul_shapes.h"
#include "ops/options.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

// grad @ unpack(packed). It is told `inputs` so that its shape does not depend on data.
Tensor input_gradient(const Tensor& grad, const Tensor& packed, c10::SymInt inputs) {
  return named("_input_gradient", [&] {
    const ForkSafeAten fork_safe;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
    const WeightShape shape = shape_of(view_packed(packed));
    const int64_t groups = shape.columns > 0 ? inputs.expect_int() / shape.columns : 1;
    require(grad.dim() > 0 && grad.size(-1) == shape.rows && groups > 0, "grad has shape ",
            grad.sizes(), ", which does not fit the weight");
    require(shape.rows % groups == 0, "in_features is ", inputs, ", which does not fit the weight");
    const Tensor wide = widened(flatten_at(grad, grad.dim() - 1));
    const int64_t each = shape.rows / groups;
    std::vector<Tensor> parts(groups);
    for (int64_t group = 0; group < groups; ++group) {
      parts[group] = times_unpacked(wide.narrow(1, group * each, each), view_packed(packed),
                                    {group * each, (group + 1) * each});
    }
    at::DimVector x_shape(grad.sizes());
    x_shape.back() = groups * shape.columns;
    return (groups == 1 ? parts[0] : at::cat(parts, 1)).to(grad.scalar_type()).view(x_shape);
  });
}

// The gradient at the input of the epilogue's function, from the one at its result `y`.
Tensor gradient_before(Function function, const Tensor& grad, const Tensor& y) {
  return function == Function::kRelu ? at::threshold_backward(grad, y, 0) : grad;
}

// Packed bytes cannot carry a gradient back to their weight. So that this is not lost silently, a
// tensor that was packed from a trainable weight gets this name, which copies do not inherit.
constexpr const char* kFromTrainable = "fakelowp: packed from a trainable weight";
constexpr const char* kNoWeightGradient =
    "fakelowp: packed comes from a weight that requires grad, but no gradient can reach a weight "
    "through its packed form. To keep it frozen, pack weight.detach(). To train it, use "
    "convert(..., trainable=True)";

bool is_from_trainable(const Tensor& packed) {
  return torch::autograd::impl::get_autograd_meta(packed) != nullptr &&
         packed.name() == kFromTrainable;
}

// True under backward(), but not under torch.autograd.grad, which names the gradients that it
// wants.
bool every_gradient_is_wanted() {
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  return wanted != nullptr && wanted->empty();
}

c10::IValue keyword(const FinishedCall& call, const char* name, const c10::IValue& absent) {
  const std::optional<int> index = call.schema.argumentIndexWithName(name);
  return index ? call.arguments[*index] : absent;
}

struct StraightThrough : torch::autograd::Function<StraightThrough> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& bias,
                        const FinishedCall& call) {
    const Tensor packed = call.tensor(1);
    const auto function = function_for(keyword(call, kFunctionArgument, false).toBool());
    context->saved_data["function"] = static_cast<int64_t>(function);
    context->saved_data["from_trainable"] = is_from_trainable(packed);
    context->saved_data["alpha"] = keyword(call, "alpha", 1.0);
    context->saved_data["beta"] = keyword(call, "beta", 1.0);
    context->saved_data["inputs"] = x.sym_size(-1);
    context->saved_data["has_bias"] = bias.has_value();
    context->saved_data["bias_is_row"] = bias && bias->dim() == 1;
    // A layer made in inference mode must stay callable outside it, though autograd will not save
    // it.
    if (packed.is_inference()) context->saved_data["packed"] = packed;
    context->save_for_backward(
        {packed.is_inference() ? Tensor() : packed,
         function == fakelowp::Function::kIdentity ? Tensor() : call.result});
    return call.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto kInputGradient =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("fakelowp::_input_gradient", "")
            .typed<Tensor(const Tensor&, const Tensor&, c10::SymInt)>();
    const ForkSafeAten fork_safe;
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    TORCH_CHECK(!data["from_trainable"].toBool() || !every_gradient_is_wanted(), kNoWeightGradient);
    const auto function = static_cast<fakelowp::Function>(data["function"].toInt());
    const Tensor grad = gradient_before(function, grads[0], saved[1]);
    const auto scaled = [&data](const Tensor& tensor, const char* name) {
      const double factor = data[name].toDouble();
      return factor == 1 ? tensor : tensor * factor;
    };
    variable_list result(3);
    if (context->needs_input_grad(0)) {
      const Tensor packed = saved[0].defined() ? saved[0] : data["packed"].toTensor();
      result[0] = scaled(kInputGradient.call(grad, packed, data["inputs"].toSymInt()), "alpha");
    }
    if (data["has_bias"].toBool() && context->needs_input_grad(1)) {
      const Tensor wide = widened(grad);  // autograd casts the sum to the bias's dtype
      const bool row = data["bias_is_row"].toBool();
      result[1] = scaled(row ? wide.sum_to_size_symint({grad.sym_size(-1)}) : wide, "beta");
    }
    return result;
  }
};

void linear_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            c10::Stack* stack) {
  const BoxedCall call{&op, keys, stack};
  if (!wants_gradient(call.argument(0)) && !wants_gradient(call.argument(2))) {
    // No backward pass will come through here to raise.
    if (at::GradMode::is_enabled() && is_from_trainable(call.argument(1).toTensor())) {
      TORCH_WARN_ONCE(kNoWeightGradient);
    }
    return run_below_autograd(op, keys, stack);
  }
  const FinishedCall done(op, keys, stack);
  stack->emplace_back(
      with_gradient<StraightThrough>(done.tensor(0), done.optional_tensor(2), done));
}

void pack_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          c10::Stack* stack) {
  const bool trainable = wants_gradient(BoxedCall{&op, keys, stack}.argument(0));
  run_below_autograd(op, keys, stack);
  if (trainable) torch::autograd::impl::set_name(stack->back().toTensor(), kFromTrainable);
}

// Only the result is cast: narrowing x first would lose accuracy and gain nothing.
void autocast_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
  op.callBoxed(stack);
  const Tensor y = stack->back().toTensor();
  if (y.scalar_type() == at::kDouble) return;
  const ForkSafeAten fork_safe;
  stack->back() = y.to(at::autocast::get_autocast_dtype(at::kCPU));
}

}  // namespace

void add_autograd_and_autocast(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<linear_autograd_kernel>());
  add_autocast(library, schema);
}

void add_autocast(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::AutocastCPU,
                torch::CppFunction::makeFromBoxedFunction<autocast_kernel>());
}

void notice_trainable_weights(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<pack_autograd_kernel>());
}

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define<input_gradient>(
      library, "_input_gradient(Tensor grad, Tensor packed, SymInt in_features) -> Tensor");
}

}  // namespace fakelowp::ops
