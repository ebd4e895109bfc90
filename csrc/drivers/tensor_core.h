#pragma once

#include <string_view>

#include "base/input_format.h"
#include "drivers/panel_product.h"

namespace fakelowp {

struct TensorCore {
  InputFormat inputs;
  TensorCoreStep step;
  int64_t promote;
};

// Refuses a combination that the table of GPUs lacks, and lists those that it has.
TensorCore find_tensor_core(std::string_view gpu, InputFormat inputs, bool half_sums,
                            int64_t promote);

struct TensorCoreCall {
  Input x;
  Input c = {};  // where the sums start
  Input bias = {};
  bool relu = false;
  Output y;
};

// With a packed fp8 weight, rows of x are scaled as its own were.
void tensor_core_linear(const Runtime& runtime, const TensorCore& core, const PanelSource& weight,
                        const TensorCoreCall& call);

}  // namespace fakelowp
