// The softmax of attention by itself, for products that are computed apart from it.
#pragma once

#include "drivers/attention.h"

namespace fakelowp {

// softmax(scale * scores + mask), with a row of y for each query of each head.
void attention_weights(const Cpu& cpu, const Heads& scores, const AttentionOptions& options,
                       const Output& y);

}  // namespace fakelowp
