// One product with an int8 or sparse weight, as the caller describes it.
#pragma once

#include <cstdint>

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "drivers/epilogue.h"
#include "format/int8.h"
#include "format/sparse.h"

namespace fakelowp {

enum class Activations : uint8_t {
  kGroup,
  kRow,
  kInt16,
  kQuantized,  // x is uint8 already
};

struct IntegerCall {
  Input x;
  Activations activations = Activations::kGroup;
  Quantization x_quantization = {};  // for kQuantized
  int64_t spill = 0;                 // if not 0, sum in saturating int16 for this many k at a time
  Epilogue epilogue;                 // an int32 y gets the sums themselves
};

void int8_linear(const Cpu& cpu, const Int8Weight& weight, const IntegerCall& call);

// Takes kRow and kQuantized activations.
void sparse_linear(const Cpu& cpu, const SparseWeight& weight, const IntegerCall& call);

}  // namespace fakelowp
