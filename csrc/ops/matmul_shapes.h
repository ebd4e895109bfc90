// Shapes for the operators that take an unpacked weight.
#pragma once

#include "drivers/cpu.h"
#include "ops/tensor_views.h"

namespace fakelowp::ops {

// The dimensions before `axis` as rows and the rest as columns. Copies only if the strides force
// it.
Tensor flatten_at(const Tensor& tensor, int64_t axis);

// A new tensor of `x.shape[:axis] + (outputs,)`, in x's dtype.
Tensor empty_result(const Tensor& x, int64_t axis, int64_t outputs);

void check_limits(int64_t inputs, int64_t outputs);

// One product of a batch. `b` is N by K, like a weight, and `c` has the result's shape.
struct Product {
  Input a;
  Input b;
  Input c;
  Output y;
};

// Follows torch.matmul's rules for shapes, and calls `multiply` for each product.
Tensor batched_matmul(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                      const std::function<void(const Cpu&, const Product&)>& multiply);

}  // namespace fakelowp::ops
