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

enum class Elementary : uint8_t {
  kSqrt,
  kRsqrt,
  kExp,
  kExp2,
  kExpm1,
  kLog,
  kLog2,
  kLog10,
  kLog1p,
  kSin,
  kCos,
  kTan,
  kAtan,
  kErf,
  kPow,
  kAtan2,
};

constexpr bool is_binary(Elementary function) { return function >= Elementary::kPow; }

// y = function(x), or function(x, other). y may be either.
struct ElementaryArgs {
  const float* x;
  const float* other;
  int64_t count;
  float* y;
};

// A sum is this many running sums, which take the values in turn and are then folded in half four
// times. Zeros before the values only rotate the running sums, and the folding pairs the same ones
// after any rotation. So padding at either end changes no bit.
constexpr int64_t kRunningSums = 16;

}  // namespace fakelowp
