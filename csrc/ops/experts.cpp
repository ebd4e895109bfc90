// A mixture of experts' linear layer, on a packed weight of any kind, and its gradient.
#include "drivers/experts.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "format/any_weight.h"
#include "ops/gradients.h"
#include "ops/scheme_options.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

// As contiguous int64.
Tensor checked_experts(const Tensor& experts, int64_t count, int64_t outputs) {
  require(count > 0 && outputs % count == 0, "count is ", count,
          ", expected a positive divisor of the weight's ", outputs, " rows");
  require(experts.dim() == 2, "experts has shape ", experts.sizes(), ", expected (tokens, slots)");
  Tensor numbers = as_int64(experts, "experts");
  for (const int64_t expert : std::span(numbers.const_data_ptr<int64_t>(), numbers.numel())) {
    require(expert >= 0 && expert <= count, "experts holds ", expert, ", expected 0 to ", count - 1,
            ", or ", count, " for none");
  }
  return numbers;
}

Tensor experts_linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                         const Tensor& experts, int64_t count, const OptionalTensor& shares,
                         std::optional<std::string_view> gate, std::string_view activations,
                         std::optional<std::string_view> accumulate, int64_t spill, int64_t chunk,
                         bool bias_first, std::string_view gpu, int64_t promote) {
  return named("experts_linear", [&] {
    const AnyProduct weight = open_product(
        view_packed(packed), {activations, accumulate, spill, chunk, bias_first, gpu, promote});
    const Tensor numbers = checked_experts(experts, count, weight.outputs);
    require((x.dim() == 2 || x.dim() == 3) &&
                x.sizes().slice(0, x.dim() - 1) == experts.sizes().slice(0, x.dim() - 1),
            "x has shape ", x.sizes(), " and experts ", experts.sizes(),
            ", expected a row for each token or for each slot");
    if (shares) {
      require(!gate, "shares and gate were both given, expected at most one");
      require(shares->sizes() == experts.sizes(), "shares has shape ", shares->sizes(),
              ", but experts has ", experts.sizes());
    }
    const int64_t each = weight.outputs / count;
    require(!gate || each % 2 == 0, "an expert has ", each, " outputs, which a gate cannot halve");
    const int64_t width = gate ? each / 2 : each;
    const auto rows = LinearTensors::floating(x, weight.inputs, 0);
    Tensor y = shares ? empty({experts.size(0), width}, x.scalar_type())
                      : empty({experts.size(0), experts.size(1), width}, x.scalar_type());
    experts_linear(
        current_cpu(), weight,
        {.x = rows.x,
         .count = count,
         .slots = experts.size(1),
         .experts = std::span(numbers.const_data_ptr<int64_t>(), numbers.numel()),
         .bias = view_bias(bias, weight.outputs),
         .gate = gate ? std::optional(function_named(*gate)) : std::nullopt,
         .shares = shares ? view_matrix(*shares, floating_dtype(*shares, "shares")) : Input{},
         .y = view_output(y, width)});
    return y;
  });
}

// For each slot, its gradient times its expert's unpacked weight.
Tensor slot_gradients(const Tensor& grad, const Tensor& packed, const Tensor& experts,
                      int64_t count, c10::SymInt inputs) {
  return named("_experts_gradient", [&] {
    const ForkSafeAten fork_safe;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCPU);
    const WeightShape shape = shape_of(view_packed(packed));
    require(inputs.expect_int() == shape.columns, "experts in groups have no gradient");
    const Tensor numbers = checked_experts(experts, count, shape.rows);
    const int64_t each = shape.rows / count;
    Tensor result = grad.new_zeros({experts.size(0), experts.size(1), shape.columns});
    for (int64_t expert = 0; expert < count; ++expert) {
      const Tensor own = numbers.eq(expert);
      const Tensor rows = widened(grad.index({own}));
      if (rows.size(0) == 0) continue;
      const Tensor product =
          times_unpacked(rows, view_packed(packed), {expert * each, (expert + 1) * each});
      result.index_put_({own}, product.to(grad.scalar_type()));
    }
    return result;
  });
}

struct ExpertsGradient : torch::autograd::Function<ExpertsGradient> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& bias,
                        const Tensor& experts, const FinishedCall& call) {
    auto& data = context->saved_data;
    data["packed"] = call.arguments[1];  // autograd would refuse to save one from inference mode
    data["count"] = call.arguments[4];
    data["inputs"] = x.sym_size(-1);
    data["is_shared"] = x.dim() == 2;
    data["has_bias"] = bias.has_value();
    context->save_for_backward({experts});
    return call.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto kSlotGradients =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("fakelowp::_experts_gradient", "")
            .typed<Tensor(const Tensor&, const Tensor&, const Tensor&, int64_t, c10::SymInt)>();
    const ForkSafeAten fork_safe;
    auto& data = context->saved_data;
    const Tensor experts = context->get_saved_variables()[0];
    const int64_t count = data["count"].toInt();
    variable_list result(4);
    if (context->needs_input_grad(0)) {
      const Tensor slots = kSlotGradients.call(grads[0], data["packed"].toTensor(), experts, count,
                                               data["inputs"].toSymInt());
      result[0] = data["is_shared"].toBool() ? slots.sum(1) : slots;
    }
    if (data["has_bias"].toBool() && context->needs_input_grad(1)) {
      const Tensor rows = widened(grads[0].flatten(0, 1));
      const Tensor sums = rows.new_zeros_symint({count + 1, rows.sym_size(1)});
      result[1] = sums.index_add(0, experts.flatten(), rows).narrow(0, 0, count).flatten();
    }
    return result;
  }
};

void experts_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             c10::Stack* stack) {
  const BoxedCall call{&op, keys, stack};
  if (!wants_gradient(call.argument(0)) && !wants_gradient(call.argument(2)) &&
      !wants_gradient(call.argument(5))) {
    return run_below_autograd(op, keys, stack);
  }
  TORCH_CHECK(call.argument(5).isNone() && call.argument(6).isNone(),
              "fakelowp::experts_linear: it has no gradient with shares or a gate; apply those to "
              "its result, or call it under no_grad()");
  const FinishedCall done(op, keys, stack);
  stack->emplace_back(with_gradient<ExpertsGradient>(done.tensor(0), done.optional_tensor(2),
                                                     done.tensor(3), done));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  constexpr const char* kSchema =
      "experts_linear(Tensor x, Tensor packed, Tensor? bias, Tensor experts, int count, "
      "Tensor? shares=None, str? gate=None, *, " FLP_SCHEME_OPTIONS ") -> Tensor";
  declare(library, kSchema, cpp_function<experts_linear_op>());
  implement_for(library, kSchema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<experts_autograd_kernel>());
  define<slot_gradients>(library,
                         "_experts_gradient(Tensor grad, Tensor packed, Tensor experts, int count, "
                         "SymInt in_features) -> Tensor");
}

}  // namespace fakelowp::ops
