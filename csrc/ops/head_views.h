// The four-dimensional arguments of attention.
#pragma once

#include "drivers/attention.h"
#include "ops/tensor_views.h"

namespace fakelowp::ops {

// (sequences, heads, positions, features)
using HeadShape = std::array<int64_t, 4>;

Heads view_heads(const Tensor& tensor, const char* name);

// Of a tensor that broadcasts to `shape`.
Heads view_broadcast(const Tensor& tensor, const char* name, HeadShape shape);

// `scores` is the shape that the mask has to broadcast to.
AttentionOptions attention_options(double scale, const OptionalTensor& mask, bool causal,
                                   int64_t window, HeadShape scores);

}  // namespace fakelowp::ops
