#include "ops/matmul_gradient.h"

#include <algorithm>

#include "ops/gradients.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

// On some CPUs torch's product rounds differently for other strides or addresses. Without this
// copy, checkpointing would change a model's gradients: it turns attention's cache off, and so
// changes the strides of the keys and values.
Tensor plain_copy(const Tensor& matrices) {
  // A matrix that `expand` has repeated is copied once, which saves memory but may round otherwise.
  // A second derivative needs each repeat by itself.
  const bool is_recorded = at::GradMode::is_enabled();
  Tensor distinct = matrices;
  for (int64_t dim = 0; dim < matrices.dim() - 2 && !is_recorded; ++dim) {
    if (matrices.sym_stride(dim) == 0) distinct = distinct.slice(dim, 0, 1);
  }
  return distinct.clone(at::MemoryFormat::Contiguous).expand_symint(matrices.sym_sizes());
}

// Autograd itself sums a gradient over the dimensions along which its tensor was broadcast.
struct MatmulGradient : torch::autograd::Function<MatmulGradient> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        const OptionalTensor& c, const FinishedCall& call) {
    context->save_for_backward({a, b});
    context->saved_data["has_c"] = c.has_value();
    return call.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const ForkSafeAten fork_safe;
    const variable_list saved = context->get_saved_variables();
    Tensor grad = plain_copy(widened(grads[0]));
    Tensor a = saved[0];
    Tensor b = saved[1];
    variable_list result(4);
    if (context->saved_data["has_c"].toBool()) result[2] = grad;
    const bool is_column = b.dim() == 1;
    if (is_column) {
      b = b.unsqueeze(-1);
      grad = grad.unsqueeze(-1);
    }
    if (a.dim() == 1) {
      a = a.unsqueeze(0);
      grad = grad.unsqueeze(-2);
    }
    const auto operand = [&](const Tensor& given) {
      return plain_copy(given.to(grad.scalar_type()));
    };
    if (context->needs_input_grad(0)) result[0] = grad.matmul(operand(b).mT());
    if (context->needs_input_grad(1)) {
      const Tensor columns = operand(a).mT().matmul(grad);
      result[1] = is_column ? columns.squeeze(-1) : columns;
    }
    return result;
  }
};

void matmul_autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            c10::Stack* stack) {
  const c10::ArrayRef<c10::IValue> given = torch::jit::last(*stack, op.schema().arguments().size());
  if (std::ranges::none_of(given, wants_gradient)) return run_below_autograd(op, keys, stack);
  const FinishedCall done(op, keys, stack);
  const std::optional<int> addend = op.schema().argumentIndexWithName("c");
  const OptionalTensor c = addend ? done.optional_tensor(*addend) : std::nullopt;
  stack->emplace_back(with_gradient<MatmulGradient>(done.tensor(0), done.tensor(1), c, done));
}

}  // namespace

void add_matmul_gradient(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<matmul_autograd_kernel>());
}

}  // namespace fakelowp::ops
