#pragma once

#include <cstdint>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "-ffast-math and its parts would change the results; build without them"
#endif

namespace fakelowp {

// The register that says how this thread rounds, and what it does with subnormals.
struct FloatControl {
#if defined(__x86_64__)
  using Bits = uint32_t;
  static constexpr Bits kDefault = 0x1F80;
  static constexpr Bits kStatusFlags = 0x3F;
  static constexpr Bits kFlushToZero = 0x8000;
  static Bits get() { return __builtin_ia32_stmxcsr(); }
  static void set(Bits value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }
#elif defined(__aarch64__)
  using Bits = uint64_t;
  static constexpr Bits kDefault = 0;
  static constexpr Bits kStatusFlags = 0;
  static constexpr Bits kFlushToZero = 1 << 24;
  static Bits get() {
    Bits value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void set(Bits value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
  // torch.set_flush_denormal does nothing on other processors.
  using Bits = int;
  static constexpr Bits kDefault = 0;
  static constexpr Bits kStatusFlags = 0;
  static constexpr Bits kFlushToZero = 0;
  static Bits get() { return kDefault; }
  static void set(Bits /*value*/) {}
#endif
};

// Keeps a setting in force while it lives, whatever the caller has set.
template <FloatControl::Bits kSetting>
class ScopedArithmetic {
 public:
  ScopedArithmetic() : saved_(FloatControl::get()) {
    if (differs()) FloatControl::set(kSetting);
  }
  ~ScopedArithmetic() {
    if (differs()) FloatControl::set(saved_);
  }
  ScopedArithmetic(const ScopedArithmetic&) = delete;
  ScopedArithmetic& operator=(const ScopedArithmetic&) = delete;

 private:
  bool differs() const { return (saved_ & ~FloatControl::kStatusFlags) != kSetting; }

  FloatControl::Bits saved_;
};

// Both round to nearest. The first keeps subnormal results, and the second makes them zeros.
using IeeeArithmetic = ScopedArithmetic<FloatControl::kDefault>;
using FlushingArithmetic = ScopedArithmetic<FloatControl::kDefault | FloatControl::kFlushToZero>;
constexpr bool kCanFlushToZero = FloatControl::kFlushToZero != 0;

}  // namespace fakelowp
