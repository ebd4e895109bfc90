// Tables that are stored by row, and bags of their rows.
#include "drivers/bags.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding_bag.h>

#include "ops/options.h"
#include "ops/plain_gradients.h"
#include "ops/straight_through.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

Tensor table_pack(const Tensor& weight, std::string_view storage) {
  return named("table_pack", [&] {
    using enum RowStorage;
    const auto chosen = choose<RowStorage>("storage", storage,
                                           {{"int8", kInt8},
                                            {"int4", kInt4},
                                            {"float32", kFloat32},
                                            {"float16", kFloat16},
                                            {"bfloat16", kBFloat16}});
    const Input values = view_weight(weight, floating_dtype(weight, "weight"));
    return pack_into_tensor([&](const Allocator& allocator) {
      pack_table(torch_threads(), values, chosen, allocator);
    });
  });
}

// Where each bag starts, and where the last one ends.
std::vector<int64_t> checked_offsets(const Tensor& indices, const OptionalTensor& given,
                                     bool has_end) {
  require(indices.dim() == (given ? 1 : 2), "indices has shape ", indices.sizes(),
          ", expected one dimension with offsets, or two without");
  std::vector<int64_t> offsets;
  if (!given) {
    for (int64_t bag = 0; bag <= indices.size(0); ++bag) offsets.push_back(bag * indices.size(1));
    return offsets;
  }
  require(given->dim() == 1 && (given->numel() > 0 || !has_end), "offsets has shape ",
          given->sizes(), ", expected one dimension",
          has_end ? " that holds at least the end" : "");
  const Tensor numbers = as_int64(*given, "offsets");
  offsets.reserve(numbers.numel() + 1);
  offsets.assign(numbers.const_data_ptr<int64_t>(),
                 numbers.const_data_ptr<int64_t>() + numbers.numel());
  require(offsets.empty() || offsets[0] == 0, "offsets starts at ",
          offsets.empty() ? 0 : offsets[0], ", expected 0");
  for (size_t bag = 1; bag < offsets.size(); ++bag) {
    require(offsets[bag] >= offsets[bag - 1] && offsets[bag] <= indices.numel(), "offsets[", bag,
            "] is ", offsets[bag], ", expected ", offsets[bag - 1], " to ", indices.numel(),
            ", the number of indices");
  }
  if (!has_end) offsets.push_back(indices.numel());
  return offsets;
}

Tensor embedding_bag_op(const Tensor& indices, const Tensor& packed, int64_t features,
                        const OptionalTensor& offsets, std::string_view mode,
                        const OptionalTensor& per_sample_weights, bool include_last_offset,
                        std::optional<int64_t> padding_idx) {
  return named("embedding_bag", [&] {
    const Table table = open_table(view_packed(packed));
    require(features == table.inputs, "features is ", features, ", but the table has ",
            table.inputs);
    const auto pooling = choose<Pooling>(
        "mode", mode, {{"sum", Pooling::kSum}, {"mean", Pooling::kMean}, {"max", Pooling::kMax}});
    require(!padding_idx || (*padding_idx >= 0 && *padding_idx < table.outputs), "padding_idx is ",
            padding_idx.value_or(0), ", but the table has ", table.outputs, " rows");
    const std::vector<int64_t> starts = checked_offsets(indices, offsets, include_last_offset);
    const Tensor rows = checked_rows("embedding_bag", indices, table.outputs);
    Tensor weights;
    if (per_sample_weights) {
      require(pooling == Pooling::kSum, "per_sample_weights were given with mode '", mode,
              "', but only 'sum' takes them");
      require(per_sample_weights->sizes() == indices.sizes(), "per_sample_weights has shape ",
              per_sample_weights->sizes(), ", but indices has ", indices.sizes());
      weights = as_float32(*per_sample_weights, "per_sample_weights");
    }
    Tensor y = empty({std::ssize(starts) - 1, features}, at::kFloat);
    pool_bags(current_cpu(), table,
              {std::span(rows.const_data_ptr<int64_t>(), rows.numel()), starts,
               weights.defined() ? weights.const_data_ptr<float>() : nullptr,
               padding_idx.value_or(-1), pooling, view_output(y, features)});
    return y;
  });
}

// Only the weights of the samples can want a gradient, and so the mode is "sum".
Tensor plain_bags(c10::ArrayRef<c10::IValue> arguments) {
  static const auto kLookUp = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow("fakelowp::embedding", "")
                                  .typed<Tensor(const Tensor&, const Tensor&, int64_t)>();
  const Tensor& given = arguments[0].toTensor();
  const Tensor indices = given.flatten();
  Tensor weights = arguments[5].toTensor().flatten();
  if (!arguments[7].isNone()) weights = weights.masked_fill(indices.eq(arguments[7].toInt()), 0);
  const Tensor rows = kLookUp.call(indices, arguments[1].toTensor(), arguments[2].toInt())
                          .to(weights.scalar_type());
  if (arguments[3].isNone())
    return rows.mul(weights.unsqueeze(1)).unflatten_symint(0, given.sym_sizes()).sum(1);
  const Tensor offsets = arguments[3].toTensor().to(at::kLong);
  return std::get<0>(at::embedding_bag(rows, at::arange(indices.sym_numel(), offsets.options()),
                                       offsets, false, 0, false, weights, arguments[6].toBool()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  define_pack<table_pack>(library, "table_pack(Tensor weight, str storage='int8') -> Tensor");
  define_like<embedding_bag_op, plain_bags>(
      library,
      "embedding_bag(Tensor indices, Tensor packed, int features, "
      "Tensor? offsets=None, str mode='sum', Tensor? per_sample_weights=None, "
      "bool include_last_offset=False, int? padding_idx=None) -> Tensor");
}

}  // namespace fakelowp::ops
