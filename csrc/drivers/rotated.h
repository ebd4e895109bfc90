#pragma once

#include <span>

#include "drivers/cpu.h"
#include "drivers/epilogue.h"
#include "drivers/pointwise.h"
#include "drivers/quantized_rows.h"
#include "format/rotated.h"

namespace fakelowp {

struct RotatedProduct {
  const RotatedWeight* weight;
  Epilogue epilogue;
};

// Multiplies x, or its norm, by each weight. Weights with the same factors share one rotation and
// quantization of it. A product may take an earlier one of the same shape as its gate.
// A centered weight has to be the only one, with just a bias and a function in its epilogue.
void rotated_linear(const Cpu& cpu, const Input& x, std::span<const RotatedProduct> products,
                    const Norm* norm = nullptr);

// For `rows` that are rotated and quantized already.
void rotated_linear(const Cpu& cpu, const ReadyRows& x, int64_t rows, const RotatedWeight& weight,
                    const Epilogue& epilogue);

}  // namespace fakelowp
