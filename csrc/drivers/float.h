#pragma once

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "drivers/epilogue.h"
#include "drivers/panel_product.h"

namespace fakelowp {

// The product is multiplied by `alpha` before the epilogue.
void float_linear(const Cpu& cpu, const PanelSource& weight, const Input& x, float alpha,
                  const Epilogue& epilogue);

}  // namespace fakelowp
