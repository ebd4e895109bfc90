#include "drivers/fused_linear.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/SmallVector.h>

#include "ops/matmul_shapes.h"
#include "ops/registration.h"
#include "ops/scheme_options.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

AnyProduct open_any_weight(const Tensor& weight, const SchemeOptions& options) {
  if (weight.is_floating_point()) {
    const Input values = view_weight(weight, floating_dtype(weight, "a weight"));
    check_limits(values.columns, values.rows);
    return unpacked_product(values);
  }
  const Packed packed = view_packed(weight);
  if (read_header(packed).kind != PackedKind::kCentered) return open_product(packed, options);
  return rotated_product(open_rotated(packed, PackedKind::kCentered));
}

// The first `count` layers read x, and any further one reads their result.
c10::SmallVector<Layer, kMostFusedLayers> open_fused_layers(at::TensorList weights,
                                                            at::TensorList biases, int64_t count,
                                                            int64_t inputs,
                                                            const SchemeOptions& options) {
  require(count >= 1 && std::ssize(weights) <= kMostFusedLayers, "weights has ", weights.size(),
          " entries, expected at most ", kMostFusedLayers, ", and at least one that reads x");
  require(biases.empty() || biases.size() == weights.size(), "biases has ", biases.size(),
          " entries, but weights has ", weights.size());
  c10::SmallVector<Layer, kMostFusedLayers> layers;
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    AnyProduct weight = open_any_weight(weights[i], options);
    const int64_t given = i < count ? inputs : layers[0].weight.outputs;
    require(weight.inputs == given && given > 0 && weight.outputs > 0, "layer ", i, " is ",
            weight.inputs, " to ", weight.outputs, ", but it is given ", given, " features");
    // An empty tensor stands for none, since torch.jit.trace takes no list of optional tensors.
    const bool has_bias = !biases.empty() && biases[i].numel() > 0;
    const Input bias = has_bias ? view_bias(biases[i], weight.outputs) : Input{};
    layers.push_back({std::move(weight), bias});
  }
  return layers;
}

// In a graph that was traced at a batch of one, the residual may turn out to be the larger operand.
Tensor with_rows_for(const Tensor& x, const OptionalTensor& residual) {
  if (!residual || residual->dim() == 0 || x.dim() == 0) return x;
  at::DimVector shape(residual->sizes());
  shape.back() = x.size(-1);
  const bool grows = x.sizes() != shape && at::are_expandable(x.sizes(), shape);
  return grows ? x.expand(at::infer_size_dimvector(x.sizes(), shape)) : x;
}

std::vector<Tensor> fused_linear_op(const Tensor& given, at::TensorList weights,
                                    at::TensorList biases, std::optional<std::string_view> function,
                                    bool gated, bool chained, const OptionalTensor& residual,
                                    std::optional<std::string_view> norm,
                                    const OptionalTensor& norm_weight,
                                    const OptionalTensor& norm_bias, double eps, bool norm_first,
                                    const OptionalTensor& lengths, std::string_view activations,
                                    std::optional<std::string_view> accumulate, int64_t spill,
                                    int64_t chunk, bool bias_first, std::string_view gpu,
                                    int64_t promote, bool zeros) {
  return named("fused_linear", [&] {
    const Tensor x = with_rows_for(given, residual);
    require(x.dim() > 0 && (!lengths || x.dim() == 3), "x has shape ", x.sizes(),
            ", expected at least one dimension, and three with lengths");
    const int64_t count = std::ssize(weights) - static_cast<int64_t>(chained);
    const auto layers =
        open_fused_layers(weights, biases, count, x.size(-1),
                          {activations, accumulate, spill, chunk, bias_first, gpu, promote});
    require(!gated || (count == 2 && layers[0].weight.outputs == layers[1].weight.outputs),
            "a gate needs two layers of the same shape");
    const bool has_one_result = gated || count == 1;
    require(has_one_result || !(function || chained || residual || (norm && !norm_first)),
            "several layers without a gate can have no step after them");

    std::vector<Tensor> results;
    c10::SmallVector<Output, kMostFusedLayers> y;
    at::DimVector shape(x.sizes());
    for (const Layer& layer : has_one_result ? c10::ArrayRef(layers.back()) : layers) {
      shape.back() = layer.weight.outputs;
      y.push_back(view_output(results.emplace_back(empty(shape, x.scalar_type())), shape.back()));
    }
    Tensor x_copy;
    Tensor residual_copy;
    FusedLinear call{.x = view_rows(x, floating_dtype(x, "x"), x_copy),
                     .layers = std::span(layers.data(), count),
                     .y = std::span(y.data(), y.size()),
                     .function = function ? function_named(*function) : Function::kIdentity,
                     .is_gated = gated,
                     .last = chained ? &layers.back() : nullptr,
                     .is_norm_first = norm_first};
    if (residual) {
      require(at::is_expandable_to(residual->sizes(), shape), "residual has shape ",
              residual->sizes(), ", which does not broadcast to ", Sizes(shape));
      call.residual = view_rows(residual->sizes() == shape ? *residual : residual->expand(shape),
                                floating_dtype(*residual, "residual"), residual_copy);
    }
    require(norm || !(norm_weight || norm_bias), "norm is None, but it has a weight or a bias");
    if (norm) {
      const int64_t width = norm_first ? x.size(-1) : shape.back();
      call.norm = {view_bias(norm_weight, width, "norm_weight"),
                   view_bias(norm_bias, width, "norm_bias"), to_float32(eps),
                   choose<bool>("norm", *norm, {{"layer", true}, {"rms", false}})};
    }
    if (lengths) call.lengths = view_lengths(lengths, x.size(0), x.size(1));
    for (size_t i = 0; zeros && i < results.size(); ++i) clear_padding(results[i], call.lengths);
    fused_linear(current_cpu(), call);
    return results;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define<fused_linear_op>(
      library,
      "fused_linear(Tensor x, Tensor[] weights, Tensor[] biases, str? function=None, "
      "bool gated=False, bool chained=False, Tensor? residual=None, str? norm=None, "
      "Tensor? norm_weight=None, Tensor? norm_bias=None, float eps=1e-05, bool norm_first=True, "
      "Tensor? lengths=None, " FLP_SCHEME_OPTIONS ", bool zeros=True) -> Tensor[]");
}

}  // namespace fakelowp::ops
