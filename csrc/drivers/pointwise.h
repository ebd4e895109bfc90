// Norms, softmax and functions, by themselves or as a step of a larger driver.
#pragma once

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "runtime/scratch.h"

namespace fakelowp {

struct NormOptions {
  Input weight;  // one row, or none
  Input bias;    // likewise
  float epsilon;
  bool centers;  // LayerNorm does, and RMSNorm does not
};

// A norm that is ready for any thread to use, while `scratch` lives.
class Norm {
 public:
  Norm(const KernelSet& kernels, const NormOptions& options, int64_t count, Scratch& scratch);

  void apply(const float* x, float* y) const;

 private:
  void (*kernel_)(const NormArgs&);
  NormArgs args_;
};

void normalize_rows(const Threads& threads, const Norm& norm, const Input& x, const Output& y);

// x is one long row.
void apply_function(const Cpu& cpu, Function function, const Input& x, const Output& y);

void evaluate_elementary(const Cpu& cpu, Elementary function, const ElementaryArgs& args);

// Of each row.
void softmax_rows(const Cpu& cpu, const Input& x, bool is_log, const Output& y);

}  // namespace fakelowp
