// The halves of a transformer's block, on rotated weights of eight bits or four.
#include "drivers/blocks.h"

#include <c10/util/SmallVector.h>

#include "ops/head_views.h"
#include "ops/options.h"
#include "ops/registration.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

using Layers = c10::SmallVector<Layer, 4>;

// Checks all but that the last layer fits the ones before it.
Layers open_layers(at::TensorList packed, at::TensorList biases) {
  require(biases.empty() || biases.size() == packed.size(), "biases has ", biases.size(),
          " entries, but packed has ", packed.size());
  Layers layers;
  for (size_t i = 0; i < packed.size(); ++i) {
    const RotatedWeight weight = open_rotated(view_packed(packed[i]));
    // An empty tensor stands for none, since torch.jit.trace takes no list of optional tensors.
    const bool has_bias = !biases.empty() && biases[i].numel() > 0;
    layers.push_back(
        {rotated_product(weight), has_bias ? view_bias(biases[i], weight.outputs) : Input{}});
    const int64_t outer = i + 1 < packed.size() ? weight.inputs : weight.outputs;
    require(outer == layers[0].weight.inputs && outer > 0, "layer ", i, " is ", weight.inputs,
            " to ", weight.outputs, ", but the block has ", layers[0].weight.inputs, " features");
  }
  return layers;
}

// The arguments that all the operators start with.
struct BlockArguments {
  BlockArguments(const Tensor& x, at::TensorList packed, at::TensorList biases,
                 const OptionalTensor& norm_weight, const OptionalTensor& norm_bias, double eps,
                 bool center, bool norm_first)
      : layers(open_layers(packed, biases)),
        width(layers[0].weight.inputs),
        tensors(LinearTensors::floating(x, width, width)),
        block{tensors.x,
              tensors.y,
              {layers.data(), layers.size()},
              {view_bias(norm_weight, width, "norm_weight"),
               view_bias(norm_bias, width, "norm_bias"), to_float32(eps), center},
              norm_first} {}

  int64_t outputs_of(size_t layer) const { return layers[layer].weight.outputs; }
  int64_t inner_width() const { return layers.back().weight.inputs; }

  Layers layers;
  int64_t width;
  LinearTensors tensors;
  Block block;
};

Tensor feed_forward_block_op(const Tensor& x, at::TensorList packed, at::TensorList biases,
                             const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                             double eps, bool center, bool norm_first, std::string_view function) {
  return named("feed_forward_block", [&] {
    require(packed.size() == 2 || packed.size() == 3, "packed has ", packed.size(),
            " weights, expected up and down, or gate, up and down");
    const BlockArguments given(x, packed, biases, norm_weight, norm_bias, eps, center, norm_first);
    for (size_t i = 0; i + 1 < packed.size(); ++i) {
      require(given.outputs_of(i) == given.inner_width(), "layer ", i, " has ", given.outputs_of(i),
              " outputs, but the last layer has ", given.inner_width(), " inputs");
    }
    feed_forward_block(current_cpu(), given.block, function_named(function));
    return given.tensors.result;
  });
}

// Returns the number of key heads.
int64_t check_heads(const BlockArguments& given, int64_t head_size) {
  const int64_t queries = given.inner_width();
  const bool is_stacked = given.layers.size() == 2;
  const int64_t keys = is_stacked ? queries : given.outputs_of(1);
  const bool fits = is_stacked ? given.outputs_of(0) == 3 * queries
                               : given.outputs_of(0) == queries && given.outputs_of(2) == keys;
  require(fits && head_size > 0 && keys > 0 && queries > 0 && keys % head_size == 0 &&
              queries % keys == 0,
          "the layers do not make heads of size ", head_size, " for the output layer's ", queries,
          " inputs");
  return keys / head_size;
}

Heads view_cache(const Tensor& cache, const char* name, HeadShape shape) {
  require(cache.sizes() == at::IntArrayRef(shape) && cache.stride(3) == 1, name, " has shape ",
          cache.sizes(), " and strides ", cache.strides(), ", expected ", at::IntArrayRef(shape),
          " with contiguous heads");
  return view_heads(cache, name);
}

Heads view_angles(const OptionalTensor& angles, const char* name, HeadShape shape) {
  if (!angles) return {};
  require(angles->dim() == 3 && angles->is_floating_point() && shape[3] % 2 == 0, name,
          " has shape ", angles->sizes(),
          ", expected floats of (batch, positions, head_size), for an even head_size");
  // It has no dimension for heads, so its batch comes out as that one.
  const Heads view = view_broadcast(*angles, name, {1, shape[0], shape[2], shape[3]});
  return {view.first, shape[0], 1, view.head_stride, 0};
}

// `keys` and `values` are undefined if there is no cache.
Tensor cached_attention_block_op(const Tensor& x, const Tensor& keys, const Tensor& values,
                                 at::TensorList packed, at::TensorList biases,
                                 const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                                 double eps, bool center, bool norm_first, int64_t head_size,
                                 double scale, const OptionalTensor& mask, bool causal,
                                 int64_t window, const OptionalTensor& cos,
                                 const OptionalTensor& sin, const OptionalTensor& query_norm,
                                 const OptionalTensor& key_norm) {
  return named(keys.defined() ? "cached_attention_block" : "attention_block", [&] {
    require(packed.size() == 2 || packed.size() == 4, "packed has ", packed.size(),
            " weights, expected query, key, value and output, or the first three as one");
    require(x.dim() == 3, "x has shape ", x.sizes(), ", expected (batch, positions, features)");
    require(cos.has_value() == sin.has_value(), "cos and sin come together");
    require(keys.defined() == values.defined(), "keys and values come together");
    const BlockArguments given(x, packed, biases, norm_weight, norm_bias, eps, center, norm_first);
    const int64_t length = keys.defined() && keys.dim() == 4 ? keys.size(2) : x.size(1);
    require(length >= x.size(1), "keys has ", length, " positions, too few for the ", x.size(1),
            " of x");
    const HeadShape cached{x.size(0), check_heads(given, head_size), length, head_size};
    const HeadShape scores{x.size(0), given.inner_width() / head_size, x.size(1), length};
    const HeadShape angles{x.size(0), 1, x.size(1), head_size};
    SelfAttention self{.sequences = x.size(0),
                       .head_size = head_size,
                       .options = attention_options(scale, mask, causal, window, scores),
                       .cos = view_angles(cos, "cos", angles),
                       .sin = view_angles(sin, "sin", angles),
                       .query_norm = view_bias(query_norm, head_size, "query_norm"),
                       .key_norm = view_bias(key_norm, head_size, "key_norm")};
    // Without a cache, keys and values are still rounded as a cache of x's type would round them.
    const bool rounds = !keys.defined() && x.element_size() < 4;
    const auto cache_for = [&](const Tensor& cache) {
      return rounds ? empty(cached, x.scalar_type()) : cache;
    };
    const Tensor key_cache = cache_for(keys);
    const Tensor value_cache = cache_for(values);
    if (key_cache.defined()) {
      self.keys = view_cache(key_cache, "keys", cached);
      self.values = view_cache(value_cache, "values", cached);
    }
    attention_block(current_cpu(), given.block, self);
    return given.tensors.result;
  });
}

// An operator of its own, because Inductor fails on one whose writable arguments are all None.
Tensor attention_block_op(const Tensor& x, at::TensorList packed, at::TensorList biases,
                          const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                          double eps, bool center, bool norm_first, int64_t head_size, double scale,
                          const OptionalTensor& mask, bool causal, int64_t window,
                          const OptionalTensor& cos, const OptionalTensor& sin,
                          const OptionalTensor& query_norm, const OptionalTensor& key_norm) {
  return cached_attention_block_op(x, {}, {}, packed, biases, norm_weight, norm_bias, eps, center,
                                   norm_first, head_size, scale, mask, causal, window, cos, sin,
                                   query_norm, key_norm);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define<feed_forward_block_op>(
      library,
      "feed_forward_block(Tensor x, Tensor[] packed, Tensor[] biases, Tensor? norm_weight, "
      "Tensor? norm_bias, float eps, bool center, bool norm_first, str function) -> Tensor");
  define<attention_block_op>(
      library,
      "attention_block(Tensor x, Tensor[] packed, Tensor[] biases, Tensor? norm_weight, "
      "Tensor? norm_bias, float eps, bool center, bool norm_first, int head_size, float scale, "
      "Tensor? mask=None, bool causal=False, int window=0, Tensor? cos=None, Tensor? sin=None, "
      "Tensor? query_norm=None, Tensor? key_norm=None) -> Tensor");
  define<cached_attention_block_op>(
      library,
      "cached_attention_block(Tensor x, Tensor(a!) keys, Tensor(b!) values, Tensor[] packed, "
      "Tensor[] biases, Tensor? norm_weight, Tensor? norm_bias, float eps, bool center, "
      "bool norm_first, int head_size, float scale, Tensor? mask=None, bool causal=False, "
      "int window=0, Tensor? cos=None, Tensor? sin=None, Tensor? query_norm=None, "
      "Tensor? key_norm=None) -> Tensor");
}

}  // namespace fakelowp::ops
