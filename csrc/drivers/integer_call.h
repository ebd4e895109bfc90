// One product with an int8 or sparse weight, as the caller describes it.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "drivers/runtime.h"

namespace fakelowp {

enum class Activations : uint8_t {
  kGroup,
  kRow,
  kInt16,
  kQuantized,  // x is uint8 already
};

struct Quantization {
  float scale = 1;
  int32_t zero_point = 0;
};

struct IntegerCall {
  Input x;
  Activations activations = Activations::kGroup;
  Quantization x_quantization = {};  // for kQuantized
  int64_t spill = 0;                 // if not 0, sum in saturating int16 for this many k at a time
  Input bias = {};
  bool relu = false;
  Output y;                          // floats, uint8, or int32 for the sums themselves
  Quantization y_quantization = {};  // for uint8
};

void int8_linear(const Runtime& runtime, const Int8Weight& weight, const IntegerCall& call);

// Takes kRow and kQuantized activations.
void sparse_linear(const Runtime& runtime, const SparseWeight& weight, const IntegerCall& call);

}  // namespace fakelowp
