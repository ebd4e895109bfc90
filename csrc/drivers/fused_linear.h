// Linear layers of any scheme, together with what a model does to each row around them:
//
//     x -> [norm] -> layers -> [function] -> [gate] -> [last layer] -> [+ residual] -> [norm] -> y
//
// Each step rounds to float32 as its own operator does, so fusing them changes no bit.
#pragma once

#include <optional>
#include <span>

#include "drivers/any_product.h"
#include "drivers/pointwise.h"

namespace fakelowp {

struct Layer {
  AnyProduct weight;
  Input bias;
};

constexpr int64_t kMostFusedLayers = 4;

struct FusedLinear {
  Input x;
  // These all read x. Several give a result each, with no step after them, unless they are gated.
  std::span<const Layer> layers;
  std::span<const Output> y;
  Function function = Function::kIdentity;
  bool is_gated = false;  // function(first layer) * second layer
  const Layer* last = nullptr;
  Input residual = {};
  std::optional<NormOptions> norm = std::nullopt;
  bool is_norm_first = true;
  // If there are any, x is sequences of equal length, and only so many rows of each are computed.
  // The others are left as they are.
  std::span<const int64_t> lengths = {};
};

void fused_linear(const Cpu& cpu, const FusedLinear& call);

}  // namespace fakelowp
