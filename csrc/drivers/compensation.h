// Rounds to four bits so that a layer's outputs move as little as they can on real inputs.
//
// Inputs are correlated, so one weight's rounding error can be partly made up for by the weights
// that have not been rounded yet. This is GPTQ (Frantar et al., 2023), in the form that needs no
// inverse (LDLQ; Chee et al., 2023). Write the rotated inputs' second moments as L D L^T, with L
// lower triangular and ones on its diagonal. Each row is rounded from its last weight to its first:
//
//     q[k] = nearest(w[k] + the sum, over j > k, of (w[j] - q[j]) * L[j][k])
//
// All sums have a fixed order, so the same moments give the same codes on every CPU.
#pragma once

#include <span>

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "quant/weights.h"

namespace fakelowp {

// `moments` is x^T x, or any multiple of it. The rows of the result are padded.
QuantizedWeight quantize_compensated(const Cpu& cpu, const Input& weight,
                                     std::span<const float> factors, const Input& moments);

}  // namespace fakelowp
