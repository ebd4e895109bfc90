// Norms of layers, groups, batches and weights.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <numeric>

#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

using Shape = c10::SymIntArrayRef;

Tensor scaled_and_shifted(Tensor y, const OptionalTensor& weight, const OptionalTensor& bias,
                          Shape shape) {
  if (weight) y = y * weight->view_symint(shape);
  return bias ? y + bias->view_symint(shape) : y;
}

// Over the last axis. The steps are those of our operator, whose sums in float32 would lose digits
// on a long row.
Tensor normalized(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps, bool centers) {
  static const Ours op("norm");
  if (TORCH_GUARD_OR_FALSE(x.sym_size(-1).sym_le(kLongestFloatMean)))
    return op(x, weight, bias, eps, centers);
  Tensor y = x.to(at::kFloat);
  if (centers) y = y - y.mean(-1, true);
  y = y * (y.square().mean(-1, true) + eps).rsqrt();
  return scaled_and_shifted(y, weight, bias, {-1}).to(x.scalar_type());
}

Tensor over_last_axes(const Tensor& x, Shape shape, const OptionalTensor& weight,
                      const OptionalTensor& bias, double eps, bool centers) {
  const int64_t first = x.dim() - std::ssize(shape);
  const auto fits = [&](const OptionalTensor& t) { return !t || t->sym_sizes() == shape; };
  if (shape.empty() || first < 0 || x.sym_sizes().slice(first) != shape || !fits(weight) ||
      !fits(bias)) {
    return kDeclined;
  }
  const auto flat = [](const OptionalTensor& t) {
    return t ? OptionalTensor(t->flatten()) : std::nullopt;
  };
  return normalized(x.flatten(first), flat(weight), flat(bias), eps, centers).view_as(x);
}

at::SymDimVector channel_shape(const Tensor& x) {
  at::SymDimVector shape(x.dim(), 1);
  shape[1] = x.sym_size(1);
  return shape;
}

Tensor by_own_statistics(const Tensor& given, const OptionalTensor& weight,
                         const OptionalTensor& bias, const OptionalTensor& running_mean,
                         const OptionalTensor& running_variance, double momentum, double eps) {
  const Tensor x = given.to(at::kFloat);
  const Tensor channels = x.transpose(0, 1).flatten(1);
  const Tensor mean = channels.mean(1);
  const at::SymDimVector shape = channel_shape(x);
  const Tensor gain = (channels.var(1, /*unbiased=*/false) + eps).rsqrt();
  const Tensor y = (x - mean.view_symint(shape)) * gain.view_symint(shape);
  if (running_mean && running_variance) {
    const at::NoGradGuard unrecorded;
    running_mean->copy_(*running_mean * (1 - momentum) + mean * momentum);
    running_variance->copy_(*running_variance * (1 - momentum) + channels.var(1) * momentum);
  }
  return scaled_and_shifted(y, weight, bias, shape).to(given.scalar_type());
}

}  // namespace

void add_norms(Table& table) {
  using enum Takes;
  using Optional = const OptionalTensor&;
  table.add("layer_norm", kFloats,
            [](const Tensor& x, Shape shape, Optional weight, Optional bias, double eps) {
              return over_last_axes(x, shape, weight, bias, eps, true);
            });
  // vmap and TorchScript's own gradients call this one, which gives the statistics too.
  table.add(
      "native_layer_norm", kFloats,
      [](const Tensor& x, Shape shape, Optional weight, Optional bias, double eps) {
        const Tensor y = at::layer_norm_symint(x, shape, weight, bias, eps);
        at::DimVector dims(shape.size());
        std::iota(dims.begin(), dims.end(), -std::ssize(dims));
        const auto [variance, mean] = at::var_mean(x, dims, /*unbiased=*/false, /*keepdim=*/true);
        return std::tuple(y, mean, (variance + eps).rsqrt());
      },
      Gradient::kOfParts);
  table.add("rms_norm", kFloats,
            [](const Tensor& x, Shape shape, Optional weight, std::optional<double> eps) {
              return over_last_axes(x, shape, weight, {}, eps.value_or(0x1p-23), false);
            });
  table.add("group_norm", kFloats,
            [](const Tensor& x, int64_t groups, Optional weight, Optional bias, double eps) {
              if (x.dim() < 2 || groups < 1 || x.sym_size(1) % groups != 0) return kDeclined;
              const Tensor rows = x.to(at::kFloat).unflatten(1, {groups, -1}).flatten(2);
              const Tensor y = normalized(rows, {}, {}, eps, true).reshape_as(x);
              return scaled_and_shifted(y, weight, bias, channel_shape(x))
                  .to(x.scalar_type())
                  .contiguous(x.suggest_memory_format());
            });
  // torch's operator must not run as well, or the running statistics would move twice.
  table.add(
      "batch_norm", kFloats,
      [](const Tensor& x, Optional weight, Optional bias, Optional mean, Optional variance,
         bool training, double momentum, double eps) {
        static const Ours op("batch_norm");
        if (x.dim() < 2) return kDeclined;
        if (training) return by_own_statistics(x, weight, bias, mean, variance, momentum, eps);
        return mean && variance ? op(x, mean, variance, weight, bias, eps) : kDeclined;
      },
      Gradient::kOfParts);
  table.add("_weight_norm", kFloat32,
            [](const Tensor& direction, const Tensor& length, int64_t dim) {
              return direction * (length / at::norm_except_dim(direction, 2, dim));
            });
}

}  // namespace fakelowp::ops::exact
