#include "ops/gradients.h"

#include "format/any_weight.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {

FinishedCall::FinishedCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           c10::Stack* stack)
    : schema(op.schema()), arguments(torch::jit::last(*stack, schema.arguments().size()).vec()) {
  run_below_autograd(op, keys, stack);
  result = torch::jit::pop(*stack).toTensor();
}

OptionalTensor FinishedCall::optional_tensor(size_t index) const {
  const OptionalTensor given = arguments[index].toOptional<Tensor>();
  return given && given->defined() ? given : std::nullopt;
}

Tensor widened(const Tensor& tensor) {
  return tensor.to(at::promoteTypes(tensor.scalar_type(), at::kFloat));
}

int64_t slice_rows(int64_t columns) {
  constexpr int64_t kSliceFloats = int64_t{1} << 18;
  constexpr int64_t kLeastRows = 256;  // fewer would slow the product
  return round_up(ceil_div(kSliceFloats, std::max<int64_t>(columns, 1)), kLeastRows);
}

Tensor unpacked_slice(Packed packed, Range rows, const Tensor& like) {
  const Tensor slice = empty({rows.size(), shape_of(packed).columns}, at::kFloat);
  unpack(torch_threads(), packed, rows, slice.mutable_data_ptr<float>());
  return slice.to(like.scalar_type());
}

Tensor times_unpacked(const Tensor& grad, Packed packed, Range rows) {
  const int64_t columns = shape_of(packed).columns;
  Tensor sum = grad.new_zeros({grad.size(0), columns});
  for (const Range part : Pieces{rows, slice_rows(columns)}) {
    sum.addmm_(grad.narrow(1, part.begin - rows.begin, part.size()),
               unpacked_slice(packed, part, grad));
  }
  return sum;
}

}  // namespace fakelowp::ops
