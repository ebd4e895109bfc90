// Arguments of the kernels that work on whole rows, between the products of a transformer.
#pragma once

#include <cstdint>

namespace fakelowp {

// y = (x - mean) / sqrt(variance + epsilon) * weight + bias. Without `centers` the mean counts as
// 0, which makes it RMSNorm. y may be x.
struct NormArgs {
  const float* x;
  int64_t count;
  const float* weight;  // padded to whole panels
  const float* bias;    // likewise; -0 stands for none
  float epsilon;
  bool centers;
  float* y;
};

// Softmax gives no weight to a key whose score is this far below the largest, in powers of two.
// Smaller weights would only bring slow subnormal products.
constexpr float kLeastLogWeight = -64;

}  // namespace fakelowp
