// torch's modules take these operators only without gradients, or only on some processors. Each
// form takes the steps of the module's other path, so that the choice changes no bit.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

struct Affine {
  const Tensor& weight;
  const Tensor& bias;

  Tensor project(const Tensor& x) const { return at::linear(x, weight, bias); }
  Tensor normalize(const Tensor& x, double eps) const {
    return at::layer_norm_symint(x, weight.sym_sizes(), weight, bias, eps);
  }
};

struct MultiheadAttention {
  // What `merge_masks` calls a mask of the keys alone.
  static constexpr int64_t kPaddingMask = 1;

  Tensor by_head(const Tensor& x, int64_t part) const {
    return at::linear(x, inputs.weight.chunk(3)[part], inputs.bias.chunk(3)[part])
        .unflatten(2, {heads, -1})
        .transpose(1, 2);
  }

  OptionalTensor additive_mask(const Tensor& like) const {
    if (!mask) return std::nullopt;
    Tensor shaped = mask_type == kPaddingMask ? mask->unsqueeze(1).unsqueeze(1) : *mask;
    if (shaped.is_floating_point()) return shaped;
    return at::zeros_like(shaped, like.options()).masked_fill(shaped, -INFINITY);
  }

  // The result, and the weights if they are wanted.
  std::tuple<Tensor, Tensor> operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                                        bool needs_weights) const {
    const Tensor q = by_head(query, 0);
    const Tensor k = by_head(key, 1);
    const Tensor v = by_head(value, 2);
    const OptionalTensor addend = additive_mask(q);
    Tensor weights;
    if (needs_weights) {
      const Tensor rows = (q * std::sqrt(1 / static_cast<double>(q.size(3)))).flatten(0, 1);
      const Tensor columns = k.flatten(0, 1).mT();
      const at::SymDimVector shape{q.sym_size(0), heads, q.sym_size(2), k.sym_size(2)};
      const Tensor scores =
          addend ? at::baddbmm(addend->expand_symint(shape).flatten(0, 1), rows, columns)
                 : at::bmm(rows, columns);
      weights = scores.softmax(-1).view_symint(shape);
    }
    const Tensor mixed =
        needs_weights ? at::matmul(weights, v) : at::scaled_dot_product_attention(q, k, v, addend);
    return {output.project(mixed.transpose(1, 2).flatten(2)), weights};
  }

  int64_t heads;
  Affine inputs;
  Affine output;
  const OptionalTensor& mask;
  std::optional<int64_t> mask_type;
};

}  // namespace

void add_fast_paths(Table& table) {
  using enum Takes;
  using Given = const Tensor&;
  table.add(
      "_native_multi_head_attention", kFloats,
      [](Given query, Given key, Given value, int64_t /*width*/, int64_t heads, Given in_weight,
         Given in_bias, Given out_weight, Given out_bias, const OptionalTensor& mask,
         bool needs_weights, bool averages_weights, std::optional<int64_t> mask_type) {
        const MultiheadAttention attention{
            heads, {in_weight, in_bias}, {out_weight, out_bias}, mask, mask_type};
        const auto [y, weights] = attention(query, key, value, needs_weights);
        return std::tuple(y, needs_weights && averages_weights ? weights.mean(1) : weights);
      },
      Gradient::kOfParts);
  table.add(
      "_transformer_encoder_layer_fwd", kFloats,
      [](Given x, int64_t /*width*/, int64_t heads, Given in_weight, Given in_bias,
         Given out_weight, Given out_bias, bool uses_gelu, bool is_norm_first, double eps,
         Given weight1, Given bias1, Given weight2, Given bias2, Given up_weight, Given up_bias,
         Given down_weight, Given down_bias, const OptionalTensor& mask,
         std::optional<int64_t> mask_type) {
        const MultiheadAttention attention{
            heads, {in_weight, in_bias}, {out_weight, out_bias}, mask, mask_type};
        const auto half = [&](const Tensor& y, Affine norm, const auto& change) {
          return is_norm_first ? y + change(norm.normalize(y, eps))
                               : norm.normalize(y + change(y), eps);
        };
        const Tensor attended = half(x, {weight1, bias1}, [&](const Tensor& y) {
          return std::get<0>(attention(y, y, y, false));
        });
        return half(attended, {weight2, bias2}, [&](const Tensor& y) {
          const Tensor up = at::linear(y, up_weight, up_bias);
          return at::linear(uses_gelu ? at::gelu(up) : up.relu(), down_weight, down_bias);
        });
      },
      Gradient::kOfParts);
  // With this answer, TransformerEncoder keeps its padding, as it does with gradients.
  table.add(
      "_nested_tensor_from_mask_left_aligned", kAnyType, [](Given /*x*/) { return false; },
      Gradient::kOfParts);
  // One direction of one layer of an LSTM. Its last result is for oneDNN's own gradient.
  table.add(
      "mkldnn_rnn_layer", kFloats,
      [](Given x, Given in_weight, Given hidden_weight, Given in_bias, Given hidden_bias,
         Tensor hidden, Tensor memory, bool is_reversed, Sizes /*batch_sizes*/, int64_t /*cell*/,
         int64_t /*width*/, int64_t /*layers*/, bool has_biases) {
        std::vector<Tensor> steps = x.unbind();
        for (size_t i = 0; i < steps.size(); ++i) {
          Tensor& step = steps[is_reversed ? steps.size() - 1 - i : i];
          std::tie(hidden, memory) =
              at::lstm_cell(step, {hidden, memory}, in_weight, hidden_weight,
                            has_biases ? in_bias : Tensor(), has_biases ? hidden_bias : Tensor());
          step = hidden;
        }
        return std::tuple(at::stack(steps), hidden, memory, Tensor());
      },
      Gradient::kOfParts);
}

}  // namespace fakelowp::ops::exact
