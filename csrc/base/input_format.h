// The formats that tensor cores take as input.
#pragma once

#include <cstdint>

#include "base/matrix.h"

namespace fakelowp {

// Packed headers store these numbers.
enum class InputFormat : uint8_t { kFp16 = 0, kBf16 = 1, kTf32 = 2, kE4M3 = 3, kE5M2 = 4 };

struct FormatFacts {
  const char* name;
  Dtype storage;
  int32_t min_exponent;
  float fp8_max;  // 0 for the others, which need no scaling
};

// A number that names no format, as in a damaged header, has a null name.
constexpr FormatFacts facts_of(InputFormat format) {
  switch (format) {
    case InputFormat::kFp16: return {"fp16", Dtype::kFloat16, -14, 0};
    case InputFormat::kBf16: return {"bf16", Dtype::kBFloat16, -126, 0};
    case InputFormat::kTf32: return {"tf32", Dtype::kFloat32, -126, 0};
    case InputFormat::kE4M3: return {"e4m3", Dtype::kE4M3, -6, 448};
    case InputFormat::kE5M2: return {"e5m2", Dtype::kE5M2, -14, 57344};
  }
  return {};
}

// In place: to nearest even, except that fp8 saturates and tf32 drops its low 13 bits.
void round_to_format(float* values, int64_t count, InputFormat format);

// What an fp8 row is divided by, so that its largest magnitude becomes the format's.
float fp8_row_scale(const Input& matrix, int64_t row, InputFormat format);

}  // namespace fakelowp
