// The two halves of a transformer's block, as the graphs of release 0.2 call them. With f for the
// half's own work,
//
//     norm first   y = x + f(norm(x))          otherwise   y = norm(x + f(x))
//
// Everything between x and y is float32, apart from keys and values in a cache.
#pragma once

#include <span>

#include "base/matrix.h"
#include "drivers/attention.h"
#include "drivers/cpu.h"
#include "drivers/fused_linear.h"

namespace fakelowp {

struct Block {
  Input x;
  Output y;
  // All but the last read x. The last one's output is added to x.
  std::span<const Layer> layers;
  NormOptions norm;
  bool is_norm_first;
};

// The layers are up and down, or gate, up and down.
void feed_forward_block(const Cpu& cpu, const Block& block, Function function);

struct SelfAttention {
  int64_t sequences;
  int64_t head_size;
  AttentionOptions options;
  // For rotary positions: a row for each query. There is one head, and each is optional.
  Heads cos = {};
  Heads sin = {};
  // RMSNorm over each head, before it is turned.
  Input query_norm = {};
  Input key_norm = {};
  // The cache, if there is one. The call fills in its last positions.
  Heads keys = {};
  Heads values = {};
};

// The layers are query, key, value and output. The first three may be one, of three equal parts.
void attention_block(const Cpu& cpu, const Block& block, const SelfAttention& self);

}  // namespace fakelowp
