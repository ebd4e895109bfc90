#include "ops/matmul_shapes.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>

#include "ops/torch_threads.h"
#include "runtime/partition.h"

namespace fakelowp::ops {
namespace {

at::DimVector join(at::IntArrayRef first, at::IntArrayRef second) {
  at::DimVector shape(first);
  shape.append(second.begin(), second.end());
  return shape;
}

at::IntArrayRef batch_of(const Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 2); }

at::DimVector broadcast_batches(const Tensor& a, const Tensor& b) {
  for (int64_t dim = -3; dim >= -std::min(a.dim(), b.dim()); --dim) {
    require(a.size(dim) == b.size(dim) || a.size(dim) == 1 || b.size(dim) == 1, "a has shape ",
            a.sizes(), " and b has shape ", b.sizes(), ", whose batch dimensions do not broadcast");
  }
  return at::infer_size_dimvector(batch_of(a), batch_of(b));
}

// A stack of matrices, expanded to the whole batch.
class Stack {
 public:
  Stack() = default;
  Stack(Tensor tensor, const char* name)
      : tensor_(std::move(tensor)), dtype_(floating_dtype(tensor_, name)) {}

  Input operator[](int64_t index) const {
    if (!tensor_.defined()) return {};
    int64_t offset = 0;
    for (int64_t dim = tensor_.dim() - 3; dim >= 0; --dim) {
      offset += index % tensor_.size(dim) * tensor_.stride(dim);
      index /= tensor_.size(dim);
    }
    return {advanced(tensor_.const_data_ptr(), offset, dtype_),
            dtype_,
            tensor_.size(-2),
            tensor_.size(-1),
            tensor_.stride(-2),
            tensor_.stride(-1)};
  }

 private:
  Tensor tensor_;
  Dtype dtype_ = Dtype::kFloat32;
};

}  // namespace

Tensor flatten_at(const Tensor& tensor, int64_t axis) {
  const ForkSafeAten fork_safe;
  return tensor.reshape({c10::multiply_integers(tensor.sizes().slice(0, axis)),
                         c10::multiply_integers(tensor.sizes().slice(axis))});
}

Tensor empty_result(const Tensor& x, int64_t axis, int64_t outputs) {
  return empty(join(x.sizes().slice(0, axis), outputs), x.scalar_type());
}

void check_limits(int64_t inputs, int64_t outputs) {
  require(inputs <= kMaxFeatures && outputs <= kMaxFeatures, "K is ", inputs, " and N is ", outputs,
          "; the limit for each is ", kMaxFeatures);
}

Tensor batched_matmul(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                      const std::function<void(const Cpu&, const Product&)>& multiply) {
  floating_dtype(a, "a");
  floating_dtype(b, "b");
  require(a.dim() >= 1 && b.dim() >= 1, "a has shape ", a.sizes(), " and b has shape ", b.sizes(),
          ", expected at least one dimension each");
  Tensor left = a.dim() == 1 ? a.unsqueeze(0) : a;
  const Tensor right = b.dim() == 1 ? b.unsqueeze(1) : b;
  const int64_t k = left.size(-1);
  const int64_t n = right.size(-1);
  require(right.size(-2) == k, "a has shape ", a.sizes(), " and b has shape ", b.sizes(),
          ", whose inner dimensions differ");
  check_limits(k, n);

  at::DimVector batch = broadcast_batches(left, right);
  const at::DimVector full_shape = join(batch, {left.size(-2), n});
  at::DimVector shape = batch;
  if (a.dim() > 1) shape.push_back(left.size(-2));
  if (b.dim() > 1) shape.push_back(n);
  Tensor result = empty(shape, at::promoteTypes(a.scalar_type(), b.scalar_type()));

  Stack addends;
  if (c && c->defined()) {
    require(at::is_expandable_to(c->sizes(), shape), "c has shape ", c->sizes(),
            ", which does not broadcast to the result's ", at::IntArrayRef(shape));
    addends = Stack(c->expand(shape).view(full_shape), "c");
  } else if (right.dim() == 2) {
    left = flatten_at(left, left.dim() - 1);  // one tall product packs b less often
    batch.clear();
  }
  if (result.numel() == 0) return result;

  const int64_t m = left.size(-2);
  const Stack lefts(left.expand(join(batch, {m, k})), "a");
  const Stack rights(right.expand(join(batch, {k, n})), "b");
  const Output y = view_output(result, n);
  const double cycles = static_cast<double>(m + 16) * static_cast<double>(k * n) / 16 + 500;
  const Cpu cpu = current_cpu();
  run_batch(cpu.threads, c10::multiply_integers(batch), cycles,
            [&](int64_t index, const Threads& threads) {
              multiply({cpu.kernels, threads}, {lefts[index],
                                                rights[index].transposed(),
                                                addends[index],
                                                {y.address(index * m, 0), y.dtype, n}});
            });
  return result;
}

}  // namespace fakelowp::ops
