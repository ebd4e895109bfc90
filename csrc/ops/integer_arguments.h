// Arguments that the int8 and sparse operators share.
#pragma once

#include "drivers/integer_call.h"
#include "ops/tensor_views.h"
#include "quant/weights.h"

namespace fakelowp::ops {

class WeightArguments {
 public:
  WeightArguments(const Tensor& weight, const OptionalTensor& scale,
                  const OptionalTensor& zero_point);

  const WeightSource& source() const { return source_; }

 private:
  Tensor scales_;
  Tensor zero_points_;
  WeightSource source_;
};

// `name` is "x" or "y".
Quantization checked_quantization(const char* name, double scale, int64_t zero_point);

}  // namespace fakelowp::ops
