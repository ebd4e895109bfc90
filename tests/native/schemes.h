// Every way through the drivers, behind one interface, for the tester and the fuzzer.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "format/header.h"

namespace fakelowp::testing {

// The same sequence everywhere, unlike the standard distributions.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint32_t below(uint32_t limit) {
    state_ = state_ * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state_ >> 33) % limit;
  }
  // Bell-shaped, within about 4 of zero.
  float value() {
    int32_t sum = 0;
    for (int i = 0; i < 4; ++i) sum += static_cast<int32_t>(below(1 << 21)) - (1 << 20);
    return static_cast<float>(sum) * 0x1p-20F;
  }

 private:
  uint64_t state_;
};

struct Operands {
  Input x;
  Input bias;
  Output y;
};

// Packs a random weight of `groups * outputs` rows of `inputs`.
using Pack =
    std::function<void(const Threads&, int64_t outputs, int64_t inputs, Random&, const Allocator&)>;
using Run = std::function<void(const Cpu&, Packed, const Operands&)>;

struct Scheme {
  std::string name;
  Pack pack;
  Run run;
  Dtype x_dtype = Dtype::kFloat32;
  Dtype y_dtype = Dtype::kFloat32;
  bool overflows = false;  // on purpose; for any other scheme, most results must be finite
};

// tests/native/digest.txt has a line for each, under its name.
const std::vector<Scheme>& schemes();

// Fills contiguous rows. Some float rows get extreme values.
void fill_input(void* x, Dtype dtype, int64_t rows, int64_t columns, Random& random);

// Starts a thread for each task. It splits even the smallest product.
Threads eager_threads(int64_t count);

}  // namespace fakelowp::testing
