// The formats that tensor cores take as input.
#pragma once

#include <cstdint>

#include "base/matrix.h"

namespace fakelowp {

// The values are stored in packed headers.
enum class InputFormat : uint8_t { kFp16, kBf16, kTf32, kE4M3, kE5M2 };

struct FormatFacts {
  const char* name;
  Dtype storage;
  int32_t min_exponent;
  float fp8_max;  // 0 for the others, which need no scaling
};

constexpr FormatFacts kFormatFacts[] = {
    {"fp16", Dtype::kFloat16, -14, 0},  {"bf16", Dtype::kBFloat16, -126, 0},
    {"tf32", Dtype::kFloat32, -126, 0}, {"e4m3", Dtype::kE4M3, -6, 448},
    {"e5m2", Dtype::kE5M2, -14, 57344},
};

constexpr const FormatFacts& facts_of(InputFormat format) {
  return kFormatFacts[static_cast<int>(format)];
}

// In place: to nearest even, except that fp8 saturates and tf32 drops its low 13 bits.
void round_to_format(float* values, int64_t count, InputFormat format);

// What an fp8 row is divided by, so that its largest magnitude becomes the format's.
float fp8_row_scale(const Input& matrix, int64_t row, InputFormat format);

}  // namespace fakelowp
