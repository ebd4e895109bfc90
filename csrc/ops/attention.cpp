// Attention in float32 and in integers, and the quantized form of keys and values.
#include <ATen/EmptyTensor.h>

#include <cmath>

#include "drivers/attention_weights.h"
#include "drivers/quantized_heads.h"
#include "drivers/written_attention.h"
#include "ops/head_views.h"
#include "ops/options.h"
#include "ops/plain_gradients.h"
#include "ops/program/memory.h"
#include "ops/registration.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

Heads view_quantized(const Tensor& x, const char* name) {
  require(x.dim() == 4 && x.scalar_type() == at::kByte && x.size(3) > kRowScaleBytes &&
              (x.stride(3) == 1 || x.numel() == 0),
          name, " is a ", dtype_name(x), " tensor of shape ", x.sizes(), " and strides ",
          x.strides(), ", expected rows from quantize_heads");
  return {{x.const_data_ptr(), Dtype::kUInt8, x.size(2), x.size(3), x.stride(2), 1},
          x.size(0),
          x.size(1),
          x.stride(0),
          x.stride(1)};
}

Heads view_cached(const Tensor& x, const char* name, bool may_be_quantized) {
  const bool is_quantized = may_be_quantized && x.scalar_type() == at::kByte;
  return is_quantized ? view_quantized(x, name) : view_heads(x, name);
}

void check_head_size(int64_t features) {
  require(features > 0 && features <= kMostHeadFeatures, "a head has ", features,
          " features, expected 1 to ", kMostHeadFeatures);
}

// What all kinds of attention take and give.
struct AttentionTensors {
  AttentionTensors(const Tensor& query, const Tensor& key, const Tensor& value,
                   const OptionalTensor& given_lengths, bool zeros, bool may_be_quantized = false)
      : queries(view_heads(query, "query")),
        keys(view_cached(key, "key", may_be_quantized)),
        values(view_cached(value, "value", may_be_quantized)),
        scores{queries.sequences, queries.count, queries.first.rows, keys.first.rows},
        lengths(view_lengths(given_lengths, scores[0], scores[2])) {
    const int64_t size = query.size(3);
    const int64_t width = value_features(values.first);
    require(keys.sequences == queries.sequences &&
                key.size(3) == (key.is_floating_point() ? size : key_row_bytes(size)) && size > 0 &&
                keys.count > 0 && queries.count % keys.count == 0,
            "key has shape ", key.sizes(), " and query ", query.sizes(),
            ", expected the same batch and features, and a whole number of query heads for each "
            "key head");
    require(key.sizes().slice(0, 3) == value.sizes().slice(0, 3), "value has shape ", value.sizes(),
            " and key ", key.sizes(), ", expected them to differ at most in the last dimension");
    require(!given_lengths || scores[2] == scores[3], "there are ", scores[2], " queries and ",
            scores[3], " keys, but with lengths there have to be equally many");
    const HeadShape shape{scores[0], scores[2], scores[1], width};
    // Each query is read before its own result is written, so the two can lie in the same place.
    const bool lies_as_result = query.storage_offset() == 0 && query.size(3) == shape[3] &&
                                query.strides() == Sizes{shape[1] * shape[2] * shape[3], shape[3],
                                                         shape[2] * shape[3], 1} &&
                                !query.is_same(key) && !query.is_same(value);
    result = program::planned_tensor(shape, query.scalar_type(), lies_as_result ? query : Tensor());
    if (!result.defined()) result = at::detail::empty_cpu(shape, query.scalar_type());
    y = view_output(result, scores[1] * width);
    if (zeros) clear_padding(result, lengths);
  }

  AttentionOptions options(const OptionalTensor& mask, bool causal, int64_t window,
                           std::optional<double> scale) const {
    const double usual = 1 / std::sqrt(static_cast<double>(queries.first.columns));
    AttentionOptions chosen =
        attention_options(scale.value_or(usual), mask, causal, window, scores);
    chosen.lengths = lengths;
    return chosen;
  }

  Heads queries;
  Heads keys;
  Heads values;
  HeadShape scores;
  std::span<const int64_t> lengths;
  Tensor result;
  Output y;
};

Tensor attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                    const OptionalTensor& mask, bool causal, int64_t window,
                    std::optional<double> scale, const OptionalTensor& lengths, bool zeros) {
  return named("attention", [&] {
    const AttentionTensors given(query, key, value, lengths, zeros);
    attention(current_cpu(), given.queries, given.keys, given.values,
              given.options(mask, causal, window, scale), given.y);
    return given.result;
  });
}

Tensor integer_attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                            const OptionalTensor& mask, bool causal, int64_t window,
                            std::optional<double> scale, const OptionalTensor& lengths,
                            std::optional<double> softcap, bool zeros) {
  return named("integer_attention", [&] {
    const AttentionTensors given(query, key, value, lengths, zeros, true);
    check_head_size(query.size(3));
    check_head_size(value_features(given.values.first));
    AttentionOptions options = given.options(mask, causal, window, scale);
    options.softcap = to_float32(softcap.value_or(0));
    require(!softcap || (options.softcap > 0 && std::isfinite(options.softcap)), "softcap is ",
            softcap.value_or(0), ", expected a positive number or None");
    integer_attention(current_cpu(), given.queries, given.keys, given.values, options, given.y);
    return given.result;
  });
}

HeadKind head_kind(std::string_view kind) {
  return choose<HeadKind>("kind", kind, {{"keys", HeadKind::kKeys}, {"values", HeadKind::kValues}});
}

Tensor quantize_heads_op(const Tensor& x, std::string_view kind) {
  return named("quantize_heads", [&] {
    const Heads heads = view_heads(x, "x");
    check_head_size(x.size(3));
    Tensor y =
        empty({x.size(0), x.size(1), x.size(2), row_bytes(head_kind(kind), x.size(3))}, at::kByte);
    quantize_heads(current_cpu(), head_kind(kind), heads, y.mutable_data_ptr<uint8_t>());
    return y;
  });
}

Tensor dequantize_heads_op(const Tensor& x, std::string_view kind, int64_t features) {
  return named("dequantize_heads", [&] {
    const Heads heads = view_quantized(x, "x");
    check_head_size(features);
    require(x.size(3) == row_bytes(head_kind(kind), features), "x has rows of ", x.size(3),
            " bytes, but ", kind, " of ", features, " features have ",
            row_bytes(head_kind(kind), features));
    Tensor y = empty({x.size(0), x.size(1), x.size(2), features}, at::kFloat);
    dequantize_heads(torch_threads(), head_kind(kind), heads, view_output(y, features));
    return y;
  });
}

Tensor written_attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                            at::TensorList addends, double scale, bool divide,
                            const OptionalTensor& lengths, bool zeros) {
  return named("written_attention", [&] {
    const AttentionTensors given(query, key, value, lengths, zeros);
    require(key.size(2) > 0, "key has shape ", key.sizes(), ", expected at least one position");
    std::vector<Heads> terms;
    for (const Tensor& addend : addends) {
      terms.push_back(view_broadcast(addend, "an addend", given.scores));
    }
    written_attention(current_cpu(), given.queries, given.keys, given.values,
                      {to_float32(scale), divide, terms, given.lengths}, given.y);
    return given.result;
  });
}

Tensor attention_weights_op(const Tensor& scores, const OptionalTensor& mask, bool causal,
                            double scale) {
  return named("attention_weights", [&] {
    const Heads heads = view_heads(scores, "scores");
    const HeadShape shape{heads.sequences, heads.count, heads.first.rows, heads.first.columns};
    const AttentionOptions options = attention_options(scale, mask, causal, 0, shape);
    Tensor y = empty(scores.sizes(), scores.scalar_type());
    attention_weights(current_cpu(), heads, options, view_output(y, heads.first.columns));
    return y;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define_like<attention_op, plain_attention>(
      library,
      "attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, *, "
      "bool causal=False, int window=0, float? scale=None, Tensor? lengths=None, bool zeros=True) "
      "-> Tensor");
  define_like<integer_attention_op, plain_integer_attention>(
      library,
      "integer_attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, *, "
      "bool causal=False, int window=0, float? scale=None, Tensor? lengths=None, "
      "float? softcap=None, bool zeros=True) -> Tensor");
  define<quantize_heads_op>(library, "quantize_heads(Tensor x, str kind) -> Tensor");
  define<dequantize_heads_op>(library,
                              "dequantize_heads(Tensor x, str kind, int features) -> Tensor");
  define<written_attention_op>(
      library,
      "written_attention(Tensor query, Tensor key, Tensor value, Tensor[] addends, "
      "float scale=1.0, bool divide=False, Tensor? lengths=None, bool zeros=True) -> Tensor");
  define_like<attention_weights_op, plain_attention_weights>(
      library,
      "attention_weights(Tensor scores, Tensor? mask=None, *, bool causal=False, "
      "float scale=1.0) -> Tensor");
}

}  // namespace fakelowp::ops
