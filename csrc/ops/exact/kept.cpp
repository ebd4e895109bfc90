// The operators that are exact as torch has them. Views, and operators that return no tensor, need
// not be listed.
#include <sstream>

#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

// None, if this overload has no such argument.
c10::IValue named_argument(const BoxedCall& call, std::string_view name) {
  const std::optional<int> index = call.op->schema().argumentIndexWithName(name);
  return index ? call.argument(*index) : c10::IValue();
}

// With any other, some kernels fuse the multiplication into the addition, and some do not.
bool has_no_alpha(const BoxedCall& call) {
  const c10::IValue alpha = named_argument(call, "alpha");
  return alpha.isNone() || (!alpha.toScalar().isSymbolic() && alpha.toScalar().equal(1));
}

bool is_real(const BoxedCall& call) {
  for (size_t i = 0; i < call.op->schema().arguments().size(); ++i) {
    if (call.argument(i).isTensor() && call.argument(i).toTensor().is_complex()) return false;
  }
  return true;
}

// In half precision, the sizes in a call decide whether a step on the way is rounded.
bool is_not_half(const BoxedCall& call) {
  return !at::isReducedFloatingType(call.argument(0).toTensor().scalar_type());
}

bool adds_in_full(const BoxedCall& call) { return has_no_alpha(call) && is_not_half(call); }

bool divides_alike(const BoxedCall& call) {
  return is_real(call) && (named_argument(call, "rounding_mode").isNone() || is_not_half(call));
}

// Threads accumulate in any order.
bool only_stores(const BoxedCall& call) { return named_argument(call, "accumulate") != true; }

bool has_no_weight(const BoxedCall& call) {
  const c10::IValue weight = named_argument(call, "weight");
  return !weight.isTensor() || !weight.toTensor().defined();
}

bool is_stable(const BoxedCall& call) { return named_argument(call, "stable") == true; }

}  // namespace

void Table::keep(const char* names, Condition condition) {
  std::istringstream words(names);
  for (std::string name; words >> name;) kept.emplace(name, condition);
}

void add_kept(Table& table) {
  // These make, copy or move values.
  table.keep(
      "empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like "
      "new_zeros ones ones_like new_ones full full_like new_full scalar_tensor eye fill "
      "fill_diagonal zero _efficientzerotensor resize resize_as set copy _to_copy clone "
      "_lazy_clone "
      "lift_fresh_copy type_as _unsafe_view _reshape_copy unsafe_split unsafe_split_with_sizes "
      "unsafe_chunk split_with_sizes_copy cat concat concatenate stack hstack vstack block_diag "
      "repeat repeat_interleave tile roll flip rot90 tril triu diag diag_embed meshgrid "
      "broadcast_tensors complex conj_physical _conj_physical pad constant_pad_nd reflection_pad1d "
      "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d "
      "pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle max_unpool2d "
      "max_unpool3d im2col upsample_nearest1d upsample_nearest2d "
      "upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
      "_upsample_nearest_exact3d embedding one_hot index _unsafe_index index_select index_copy "
      "index_fill gather take take_along_dim scatter select_scatter slice_scatter diagonal_scatter "
      "masked_fill masked_scatter masked_select where nan_to_num dropout _pack_padded_sequence");
  // These compare, choose or count.
  table.keep(
      "eq ne lt le gt ge isnan isinf isposinf isneginf isfinite isin signbit logical_and "
      "logical_or "
      "logical_xor logical_not all any nonzero count_nonzero max min amax amin aminmax argmax "
      "argmin "
      "maximum minimum fmax fmin cummax cummin _cummax_helper _cummin_helper heaviside nextafter "
      "median kthvalue clamp clamp_min clamp_max clip relu "
      "relu6 hardtanh threshold hardshrink bucketize searchsorted histc _unique2 unique_dim "
      "unique_consecutive max_pool1d max_pool2d max_pool3d max_pool2d_with_indices "
      "max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d");
  // IEEE 754 fixes each step of these, and no kernel of theirs can reorder or fuse the steps.
  table.keep(
      "neg sign copysign floor ceil trunc round frac fmod remainder "
      "leaky_relu _prelu_kernel "
      "hardsigmoid hardswish cumsum cumprod col2im");
  table.keep("mul reciprocal abs sgn", is_real);
  table.keep("div", divides_alike);
  table.keep("floor_divide", is_not_half);
  table.keep("add sub rsub", has_no_alpha);
  table.keep("index_add scatter_add scatter_reduce", adds_in_full);
  table.keep("index_put _index_put_impl put", only_stores);
  table.keep("nll_loss_forward", has_no_weight);
  table.keep("sort", is_stable);
}

}  // namespace fakelowp::ops::exact
