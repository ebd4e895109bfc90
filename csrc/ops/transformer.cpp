// What a transformer does between its products, with the same bits on every CPU.
#include <ATen/ops/empty_like.h>

#include "drivers/pointwise.h"
#include "drivers/rotary.h"
#include "format/any_weight.h"
#include "ops/head_views.h"
#include "ops/options.h"
#include "ops/plain_gradients.h"
#include "ops/registration.h"
#include "ops/torch_threads.h"
#include "runtime/partition.h"

namespace fakelowp::ops {
namespace {

Tensor empty_rows(const Tensor& indices, int64_t width, at::ScalarType dtype) {
  at::DimVector shape(indices.sizes());
  shape.push_back(width);
  return empty(shape, dtype);
}

// It takes no dtype for its result, because the AOTInductor of torch 2.9 would pass the wrong one.
Tensor embedding(const Tensor& indices, const Tensor& packed, int64_t features) {
  return named("embedding", [&] {
    const WeightShape table = shape_of(view_packed(packed));
    require(features == table.columns, "features is ", features, ", but the table has ",
            table.columns);
    const Tensor numbers = checked_rows("embedding", indices, table.rows);
    const std::span rows(numbers.const_data_ptr<int64_t>(), numbers.numel());
    Tensor y = empty_rows(indices, features, at::kFloat);
    unpack_rows(torch_threads(), view_packed(packed), rows, view_output(y, features));
    return y;
  });
}

Tensor norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
            bool center) {
  return named("norm", [&] {
    require(x.dim() > 0, "x has no dimensions, expected at least one");
    const int64_t width = x.size(-1);
    const auto tensors = LinearTensors::floating(x, width, width);
    const Cpu cpu = current_cpu();
    Scratch scratch;
    const Norm norm(
        cpu.kernels,
        {view_bias(weight, width, "weight"), view_bias(bias, width), to_float32(eps), center},
        width, scratch);
    normalize_rows(cpu.threads, norm, tensors.x, tensors.y);
    return tensors.result;
  });
}

Tensor apply_function_op(const Tensor& x, std::string_view function) {
  return named("apply_function", [&] {
    const Dtype dtype = floating_dtype(x, "x");
    const ForkSafeAten fork_safe;
    // With the same strides and no gaps, both can be walked as one row.
    Tensor y = at::empty_like(x);
    const Tensor source = x.is_non_overlapping_and_dense() ? x : y.copy_(x);
    apply_function(current_cpu(), function_named(function),
                   {source.const_data_ptr(), dtype, 1, x.numel(), 0, 1}, view_output(y, x.numel()));
    return y;
  });
}

std::tuple<Tensor, Tensor> rotary_tables(const Tensor& positions, const Tensor& frequencies,
                                         double scale) {
  return named("rotary_tables", [&] {
    const int64_t half = frequencies.numel();
    const Input given = view_bias(frequencies, half, "frequencies");
    const Tensor numbers = as_int64(positions, "positions");
    const Tensor cos = empty_rows(positions, 2 * half, at::kFloat);
    const Tensor sin = empty_rows(positions, 2 * half, at::kFloat);
    const auto* each = numbers.const_data_ptr<int64_t>();
    auto* cos_rows = cos.mutable_data_ptr<float>();
    auto* sin_rows = sin.mutable_data_ptr<float>();
    run_ranges(torch_threads(), numbers.numel(), 1, static_cast<double>(60 * half),
               [&](Range rows) {
                 std::vector<float> floats(half);
                 read_floats(given, {0, 1}, {0, half}, floats.data(), 0);
                 for (int64_t row = rows.begin; row < rows.end; ++row) {
                   rotary_row(each[row], floats, static_cast<float>(scale),
                              cos_rows + 2 * half * row, sin_rows + 2 * half * row);
                 }
               });
    return std::tuple(cos, sin);
  });
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  return named("rope", [&] {
    const Heads heads = view_heads(x, "x");
    require(x.scalar_type() == at::kFloat && x.size(3) % 2 == 0, "x is a ", dtype_name(x),
            " tensor of shape ", x.sizes(), ", expected float32 heads of even size");
    const HeadShape angles{x.size(0), 1, x.size(2), x.size(3)};
    const Heads cosines = view_broadcast(cos, "cos", angles);
    const Heads sines = view_broadcast(sin, "sin", angles);
    Tensor y = empty({x.size(0), x.size(2), x.size(1), x.size(3)}, at::kFloat);
    if (y.numel() > 0) apply_rope(torch_threads(), heads, cosines, sines, y.data_ptr<float>());
    y.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(),
                                                   Sizes{y.stride(0), y.stride(2), y.stride(1), 1});
    return y;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define<embedding>(library, "embedding(Tensor indices, Tensor packed, int features) -> Tensor");
  define_like<norm, plain_norm>(
      library,
      "norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, "
      "bool center=True) -> Tensor");
  define_like<apply_function_op, plain_function>(
      library, "apply_function(Tensor x, str function) -> Tensor");
  define<rotary_tables>(library,
                        "rotary_tables(Tensor positions, Tensor frequencies, float scale=1.0) "
                        "-> (Tensor cos, Tensor sin)");
  define<rope>(library, "rope(Tensor x, Tensor cos, Tensor sin) -> Tensor");
}

}  // namespace fakelowp::ops
