// One linear layer of a mixture of experts, under any scheme.
//
// The experts' weights are packed as one tall weight, so an expert is a range of its outputs. Each
// token has a few slots, and each slot names an expert. The slots are sorted by expert, so that a
// weight is read once for all its tokens:
//
//     token    0     1     2               job   expert 0   expert 1   expert 2
//     expert  2 0   1 2   2 0              rows    0 2         1        0 1 2
//
// A row's result never depends on the other rows of its job.
#pragma once

#include <optional>
#include <span>

#include "base/matrix.h"
#include "drivers/any_product.h"

namespace fakelowp {

struct ExpertsCall {
  Input x;        // a row for each token, or for each slot
  int64_t count;  // of experts
  int64_t slots;  // of each token
  // For each slot, from 0 to `count`. That last number stands for no expert, and gives zeros.
  std::span<const int64_t> experts;
  Input bias = {};  // one row, for the whole weight
  // If given, a result is function(its first half) * its second half.
  std::optional<Function> gate = std::nullopt;
  // Tokens by slots, and never with a gate. If given, a token's results are multiplied by these and
  // added, by expert.
  Input shares = {};
  Output y;
};

void experts_linear(const Cpu& cpu, const AnyProduct& weight, const ExpertsCall& call);

}  // namespace fakelowp
