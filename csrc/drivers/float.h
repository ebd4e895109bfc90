#pragma once

#include "drivers/panel_product.h"

namespace fakelowp {

void float_linear(const Runtime& runtime, const PanelSource& weight, const Input& x,
                  const PanelProduct::Finish& finish, const Output& y);

}  // namespace fakelowp
