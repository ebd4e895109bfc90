#include "ops/head_views.h"

#include "base/error.h"
#include "ops/options.h"

namespace fakelowp::ops {

Heads view_heads(const Tensor& tensor, const char* name) {
  require(tensor.dim() == 4, name, " has shape ", tensor.sizes(),
          ", expected (batch, heads, positions, features)");
  floating_dtype(tensor, name);
  return view_broadcast(tensor, name,
                        {tensor.size(0), tensor.size(1), tensor.size(2), tensor.size(3)});
}

Heads view_broadcast(const Tensor& tensor, const char* name, HeadShape shape) {
  HeadShape strides{};
  bool fits = tensor.dim() <= 4;
  for (int64_t back = 1; fits && back <= tensor.dim(); ++back) {
    if (tensor.size(-back) == 1) continue;
    fits = tensor.size(-back) == shape[4 - back];
    strides[4 - back] = tensor.stride(-back);
  }
  require(fits, name, " has shape ", tensor.sizes(), ", which does not broadcast to ",
          at::IntArrayRef(shape));
  const Dtype dtype =
      tensor.scalar_type() == at::kBool ? Dtype::kUInt8 : floating_dtype(tensor, name);
  return {{tensor.const_data_ptr(), dtype, shape[2], shape[3], strides[2], strides[3]},
          shape[0],
          shape[1],
          strides[0],
          strides[1]};
}

AttentionOptions attention_options(double scale, const OptionalTensor& mask, bool causal,
                                   int64_t window, HeadShape scores) {
  require(window >= 0 && (causal || window == 0), "window is ", window,
          ", expected 0, or a positive number of keys together with causal=True");
  return {to_float32(scale), mask ? view_broadcast(*mask, "mask", scores) : Heads{}, causal,
          window};
}

}  // namespace fakelowp::ops
