// One linear layer of a mixture of experts, under any scheme.
//
// The experts' weights are packed as one tall weight, so an expert is a range of its outputs. Each
// token has a few slots, and each slot names an expert. The slots are sorted by expert, so that a
// weight is read once for all its tokens:
//
//     token    0     1     2               job   expert 2   expert 0   expert 1
//     expert  2 0   1 2   2 0              rows   0 1 2       0 2         1
//
// A row's result never depends on the other rows of its job.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "drivers/epilogue.h"

namespace fakelowp {

struct StackedWeight {
  int64_t outputs;  // of all experts together
  int64_t inputs;
  int64_t cut;  // ranges of outputs start and end at multiples of this, or at the last one
  std::function<void(const Cpu&, const Input& x, Range outputs, const Epilogue&)> multiply;
};

// `multiply(cpu, part of the weight, x, epilogue)` runs the scheme's driver.
template <typename Weight, typename Multiply>
StackedWeight stacked(const Weight& weight, Multiply multiply) {
  return {weight.outputs, weight.inputs, weight.cut(),
          [=](const Cpu& cpu, const Input& x, Range outputs, const Epilogue& epilogue) {
            multiply(cpu, weight.part(outputs), x, epilogue);
          }};
}

struct ExpertsCall {
  Input x;        // a row for each token, or for each slot
  int64_t count;  // of experts
  int64_t slots;  // of each token
  // For each slot, from 0 to `count`. That last number stands for no expert, and gives zeros.
  std::span<const int64_t> experts;
  Input bias = {};  // one row, for the whole weight
  // If given, a result is function(its first half) * its second half.
  std::optional<Function> gate = std::nullopt;
  // Tokens by slots. If given, a token's results are multiplied by these and added, in order.
  Input shares = {};
  Output y;
};

void experts_linear(const Cpu& cpu, const StackedWeight& weight, const ExpertsCall& call);

}  // namespace fakelowp
