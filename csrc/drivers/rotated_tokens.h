#pragma once

#include <memory>
#include <span>
#include <vector>

#include "drivers/cpu.h"
#include "drivers/epilogue.h"
#include "format/rotated.h"

namespace fakelowp {

// Rows of x, rotated and quantized once for all the experts, since those share their factors.
class RotatedTokens {
 public:
  RotatedTokens(const Cpu& cpu, const Input& x, const RotatedWeight& weight);

  void multiply(const Cpu& cpu, std::span<const int64_t> tokens, Range outputs,
                const Epilogue& epilogue) const;

 private:
  struct Picked;
  struct Scaling {
    int32_t shift;
    float scale;
    float magnitude;
  };

  const RotatedWeight& weight_;
  std::unique_ptr<uint8_t[]> bytes_;
  std::vector<Scaling> scalings_;
};

}  // namespace fakelowp
