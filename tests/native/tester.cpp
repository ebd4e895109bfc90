// Runs every scheme on every available kernel set at several thread counts, with its buffers
// against guard pages. It prints the sets that it ran, and then a digest of each scheme's packed
// bytes and outputs. Those must agree between builds; the Python tests tie the same kernels to the
// NumPy reference.
//
// Usage: tester [--concurrent | --two-threads | --sets]
#include <cfenv>
#include <cmath>
#include <future>
#include <iomanip>
#include <iostream>
#include <memory>
#include <set>

#include "base/narrow_float.h"
#include "guarded_buffer.h"
#include "schemes.h"

namespace fakelowp::testing {
namespace {

struct Shape {
  int64_t m, k, n;
};

constexpr Shape kShapes[] = {{1, 1, 1},   {1, 300, 150}, {2, 65, 70},   {3, 31, 33},  {4, 0, 5},
                             {5, 64, 17}, {7, 530, 20},  {13, 37, 130}, {26, 96, 66}, {70, 9, 35},
                             {140, 5, 3}, {1, 34001, 2}, {3, 4100, 3}};

uint64_t mix(uint64_t digest, uint64_t value) { return (digest ^ value) * 0x100000001B3ULL; }

// Infinities and NaN are all alike, so a digest of mostly those would show little.
struct Tally {
  int64_t results = 0;
  int64_t finite = 0;
};

uint64_t digest_of(const Output& y, int64_t rows, Tally* tally) {
  uint64_t digest = 0;
  std::vector<float> row(y.columns);
  for (int64_t m = 0; m < rows; ++m) {
    read_floats({y.data, y.dtype, rows, y.columns, y.columns, 1}, {m, m + 1}, {0, y.columns},
                row.data(), 0);
    for (int64_t n = 0; n < y.columns; ++n) {
      const uint32_t bits =
          y.dtype == Dtype::kInt32 ? read<uint32_t>(y.address(m, n)) : bits_of(row[n]);
      if (tally != nullptr)
        *tally = {tally->results + 1, tally->finite + (std::isfinite(row[n]) ? 1 : 0)};
      digest = mix(digest, std::isnan(row[n]) ? 1 : bits);  // NaN payloads may differ
    }
  }
  return digest;
}

// Flushes subnormals and rounds upward while it lives. New threads inherit that.
class HostileEnvironment {
 public:
  HostileEnvironment() {
    std::fegetenv(&saved_);
    std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
    uint64_t control = 0;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
  }
  ~HostileEnvironment() { std::fesetenv(&saved_); }

  static bool is_in_force() {
    const volatile float subnormal = 1e-40F;
    const volatile float doubled = subnormal * 2;
    return bits_of(doubled) == 0 && std::fegetround() == FE_UPWARD;
  }

 private:
  std::fenv_t saved_{};
};

class Case {
 public:
  Case(const Scheme& scheme, Shape shape, uint64_t seed, int64_t packing_threads)
      : scheme_(scheme), rows_(shape.m), at_end_(seed % 4 != 0) {
    Random random(seed);
    scheme.pack(eager_threads(packing_threads), shape.n, shape.k, random,
                [&](int64_t rows, int64_t row_bytes) {
                  packed_ = {buffer(rows * row_bytes), rows, row_bytes};  // its size is often odd
                  return packed_.data;
                });
    const Header header = read_header(packed_);
    const int64_t k = header.inputs;
    outputs_ = header.outputs;
    uint8_t* x = buffer(rows_ * k * size_of(scheme.x_dtype));
    uint8_t* bias = buffer(outputs_ * 4);
    fill_input(x, scheme.x_dtype, rows_, k, random);
    fill_input(bias, Dtype::kFloat32, 1, outputs_, random);
    x_ = {x, scheme.x_dtype, rows_, k, k, 1};
    bias_ = {bias, Dtype::kFloat32, 1, outputs_, 0, 1};
  }

  // How many tasks the driver makes for 64 threads, with its real costs. It runs none of them.
  int64_t count_tasks(const KernelSet& kernels) const {
    static int64_t tasks;
    tasks = 1;
    const Threads counting{
        64, [](int64_t count, const std::function<void(int64_t)>&) { tasks = count; }};
    const GuardedBuffer y(rows_ * outputs_ * size_of(scheme_.y_dtype), at_end_);
    scheme_.run({kernels, counting}, packed_, {x_, bias_, {y.data(), scheme_.y_dtype, outputs_}});
    return tasks;
  }

  uint64_t run(const KernelSet& kernels, int64_t threads, Tally* tally = nullptr) const {
    const GuardedBuffer memory(rows_ * outputs_ * size_of(scheme_.y_dtype), at_end_);
    const Output y{memory.data(), scheme_.y_dtype, outputs_};
    {
      const auto hostile = threads % 2 == 0 ? std::make_unique<HostileEnvironment>() : nullptr;
      scheme_.run({kernels, eager_threads(threads)}, packed_, {x_, bias_, y});
      require(!hostile || HostileEnvironment::is_in_force(), "the caller's arithmetic was changed");
    }
    check_checksum(packed_);
    return mix(digest_of(y, rows_, tally), read_header(packed_).checksum);
  }

 private:
  uint8_t* buffer(int64_t size) {
    return buffers_.emplace_back(std::make_unique<GuardedBuffer>(size, at_end_))->data();
  }

  const Scheme& scheme_;
  int64_t rows_;
  int64_t outputs_ = 0;
  bool at_end_;
  std::vector<std::unique_ptr<GuardedBuffer>> buffers_;
  Packed packed_;
  Input x_;
  Input bias_;
};

// Three callers at once share the packed weight and the input.
uint64_t run_concurrently(const Case& test, const KernelSet& kernels, int64_t threads) {
  const auto call = [&] { return test.run(kernels, threads); };
  auto second = std::async(std::launch::async, call);
  auto third = std::async(std::launch::async, call);
  const uint64_t digest = call();
  require(second.get() == digest && third.get() == digest, "concurrent callers disagree");
  return digest;
}

void check_that_threads_go_where_they_pay() {
  struct Expected {
    Shape shape;
    int64_t least;
    int64_t most;
  };
  constexpr Expected kExpected[] = {
      {{1, 8, 32}, 1, 1}, {{1, 256, 4096}, 2, 64}, {{768, 128, 2048}, 64, 64}};
  const std::set<std::string> one_for_each_driver = {"group",     "rotated", "sparse 1x4",
                                                     "fp16 sums", "float32", "H100 fp16"};
  for (const Scheme& scheme : schemes()) {
    if (!one_for_each_driver.contains(scheme.name)) continue;
    for (const auto& [shape, least, most] : kExpected) {
      const Case test(scheme, shape, 1, 1);
      for (const KernelSet& set : available_kernel_sets()) {
        const int64_t tasks = test.count_tasks(set);
        // The matrix unit is through so soon that the last threads would not repay their waking.
        const bool is_matrix_unit = scheme.name == "rotated" && std::string_view(set.name) == "amx";
        require((is_matrix_unit ? std::min<int64_t>(least, 48) : least) <= tasks && tasks <= most,
                scheme.name, " on ", set.name, " makes ", tasks, " tasks at M = ", shape.m,
                ", K = ", shape.k, ", N = ", shape.n);
      }
    }
  }
}

// From the name and the shape alone, so that adding a scheme changes no other's inputs.
uint64_t seed_for(const Scheme& scheme, Shape shape) {
  uint64_t seed = 0;
  for (const char letter : scheme.name) seed = mix(seed, letter);
  return mix(mix(mix(seed, shape.m), shape.k), shape.n);
}

std::vector<int64_t> thread_counts(std::string_view option, Shape shape) {
  if (option == "--concurrent") return {3};
  if (option == "--two-threads") return {2};  // for emulators and ASan, which are slow
  if (shape.m == 70) return {1, 2, 3, 16, 64};
  return {1, 2, 3, 16};
}

uint64_t check_scheme(const Scheme& scheme, std::string_view option) {
  const bool concurrent = option == "--concurrent";
  std::span<const KernelSet> sets = available_kernel_sets();
  if (concurrent) sets = sets.last(1);  // the drivers share the work alike in every set
  // The portable set is by far the slowest, so a slow run has it only for the expected result.
  const size_t skipped = !option.empty() && sets.size() > 1 ? 1 : 0;
  uint64_t digest = 0;
  Tally tally;
  for (const Shape shape : kShapes) {
    const uint64_t seed = seed_for(scheme, shape);
    const uint64_t expected = Case(scheme, shape, seed, 1).run(sets.front(), 1, &tally);
    const Case test(scheme, shape, seed, 3);
    for (const KernelSet& set : sets.subspan(skipped)) {
      for (const int64_t threads : thread_counts(option, shape)) {
        const uint64_t actual =
            concurrent ? run_concurrently(test, set, threads) : test.run(set, threads);
        require(actual == expected, scheme.name, " at M = ", shape.m, ", K = ", shape.k,
                ", N = ", shape.n, " differs on ", set.name, " with ", threads, " threads");
      }
    }
    digest = mix(digest, expected);
  }
  require(scheme.overflows || 4 * tally.finite > 3 * tally.results, scheme.name, " gives only ",
          tally.finite, " finite results in ", tally.results);
  return digest;
}

void run_all(std::string_view option) {
  std::cout << "sets:";
  for (const KernelSet& set : available_kernel_sets()) std::cout << ' ' << set.name;
  std::cout << '\n' << std::hex << std::setfill('0');
  if (option == "--sets") return;
  if (option.empty()) check_that_threads_go_where_they_pay();
  for (const Scheme& scheme : schemes()) {
    std::cout << std::setw(16) << check_scheme(scheme, option) << ' ' << scheme.name << '\n';
  }
}

}  // namespace
}  // namespace fakelowp::testing

int main(int argc, char** argv) {
  try {
    fakelowp::testing::run_all(argc > 1 ? argv[1] : "");
  } catch (const std::exception& error) {
    std::cerr << "FAILED: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
