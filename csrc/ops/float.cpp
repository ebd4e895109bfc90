#include "drivers/float.h"

#include <ATen/ops/matmul.h>

#include "ops/matmul_shapes.h"
#include "ops/options.h"
#include "ops/registration.h"
#include "ops/straight_through.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

// Paddle stores a padded weight with this many spare rows and columns.
constexpr int64_t kPaddlePadding = 4;

Dtype storage_for(at::ScalarType dtype) {
  if (dtype == at::kFloat) return Dtype::kFloat32;
  if (dtype == at::kHalf) return Dtype::kFloat16;
  if (dtype == at::kBFloat16) return Dtype::kBFloat16;
  fail("dtype is ", c10::getDtypeNames(dtype).first, ", expected float32, float16 or bfloat16");
}

Tensor float_pack(const Tensor& weight, std::optional<at::ScalarType> dtype) {
  return named("float_pack", [&] {
    const Input source = view_weight(weight, floating_dtype(weight, "weight"));
    const Dtype storage = storage_for(dtype.value_or(at::kFloat));
    return pack_into_tensor([&](const Allocator& allocator) {
      pack_float(torch_threads(), source, storage, allocator);
    });
  });
}

Tensor float_linear_op(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                       double alpha, double beta, bool relu) {
  return named("float_linear", [&] {
    const PanelWeight weight = open_panels(view_packed(packed), PackedKind::kFloat);
    const auto tensors = LinearTensors::floating(x, weight.inputs, weight.outputs);
    Epilogue epilogue{
        .bias_factor = to_float32(beta), .function = function_for(relu), .y = tensors.y};
    Tensor bias_rows;
    if (bias && bias->dim() > 1) {
      require(bias->sizes() == tensors.result.sizes(), "bias has shape ", bias->sizes(),
              ", expected [", weight.outputs, "] or the output's ", tensors.result.sizes());
      bias_rows = flatten_at(*bias, bias->dim() - 1);
      epilogue.bias = view_matrix(bias_rows, floating_dtype(bias_rows, "bias"));
    } else {
      epilogue.bias = view_bias(bias, weight.outputs);
    }
    float_linear(current_cpu(), weight, tensors.x, to_float32(alpha), epilogue);
    return tensors.result;
  });
}

Tensor float_fc(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                int64_t in_num_col_dims, bool padding_weights, bool relu) {
  return named("float_fc", [&] {
    const int64_t padding = padding_weights ? kPaddlePadding : 0;
    require(weight.dim() == 2 && weight.size(0) >= padding && weight.size(1) >= padding,
            "weight has shape ", weight.sizes(), ", expected ",
            padding_weights ? "(K + 4, N + 4)" : "(K, N)");
    Input source = view_matrix(weight, floating_dtype(weight, "weight")).transposed();
    source.rows -= padding;
    source.columns -= padding;
    check_limits(source.columns, source.rows);
    require(in_num_col_dims >= 1 && in_num_col_dims < x.dim(), "in_num_col_dims is ",
            in_num_col_dims, ", expected at least 1 and less than x's ", x.dim(), " dimensions");
    const Dtype dtype = floating_dtype(x, "x");
    const Tensor rows = flatten_at(x, in_num_col_dims);
    require(rows.size(1) == source.columns, "x of shape ", x.sizes(),
            " flattens to K = ", rows.size(1), ", but weight of shape ", weight.sizes(),
            " has K = ", source.columns);
    // Paddle also stores a bias as one row.
    const OptionalTensor flat_bias = bias && bias->dim() == 2 ? bias->squeeze(0) : bias;
    Tensor y = empty_result(x, in_num_col_dims, source.rows);
    float_linear(current_cpu(), source, view_matrix(rows, dtype), 1,
                 {.bias = view_bias(flat_bias, source.rows),
                  .function = function_for(relu),
                  .y = view_output(y, source.rows)});
    return y;
  });
}

Tensor float_matmul(const Tensor& a, const Tensor& b, const OptionalTensor& c, double alpha,
                    double beta) {
  return named("float_matmul", [&] {
    if (a.scalar_type() == at::kDouble || b.scalar_type() == at::kDouble) {
      floating_dtype(a, "a");
      floating_dtype(b, "b");
      const ForkSafeAten fork_safe;
      Tensor y = at::matmul(a.to(at::kDouble), b.to(at::kDouble)).mul_(alpha);
      return c && beta != 0 ? y.add_(*c, beta) : y;
    }
    const float alpha32 = to_float32(alpha);
    const float beta32 = to_float32(beta);
    return batched_matmul(a, b, c, [&](const Cpu& cpu, const Product& product) {
      float_linear(cpu, product.b, product.a, alpha32,
                   {.bias = product.c, .bias_factor = beta32, .y = product.y});
    });
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define_pack<float_pack>(library,
                          "float_pack(Tensor weight, *, ScalarType? dtype=None) -> Tensor");
  define_linear<float_linear_op>(
      library,
      "float_linear(Tensor x, Tensor packed, Tensor? bias=None, *, float alpha=1.0, "
      "float beta=1.0, bool relu=False) -> Tensor");
  define<float_fc>(library,
                   "float_fc(Tensor x, Tensor weight, Tensor? bias=None, *, int in_num_col_dims=1, "
                   "bool padding_weights=False, bool relu=False) -> Tensor");
  define<float_matmul>(library,
                       "float_matmul(Tensor a, Tensor b, Tensor? c=None, *, float alpha=1.0, "
                       "float beta=1.0) -> Tensor");
}

}  // namespace fakelowp::ops
