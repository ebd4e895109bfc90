#pragma once

#include <cstdint>

namespace fakelowp {

// While it lives, this thread rounds to nearest and keeps subnormals, whatever the caller has set.
class IeeeArithmetic {
 public:
  IeeeArithmetic() : saved_(control()) {
    if (differs()) set_control(kDefault);
  }
  ~IeeeArithmetic() {
    if (differs()) set_control(saved_);
  }
  IeeeArithmetic(const IeeeArithmetic&) = delete;
  IeeeArithmetic& operator=(const IeeeArithmetic&) = delete;

 private:
#if defined(__x86_64__)
  using Control = uint32_t;
  static constexpr Control kDefault = 0x1F80;
  static constexpr Control kStatusFlags = 0x3F;
  static Control control() { return __builtin_ia32_stmxcsr(); }
  static void set_control(Control value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }
#elif defined(__aarch64__)
  using Control = uint64_t;
  static constexpr Control kDefault = 0;
  static constexpr Control kStatusFlags = 0;
  static Control control() {
    Control value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void set_control(Control value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
  // torch.set_flush_denormal does nothing on other processors.
  using Control = int;
  static constexpr Control kDefault = 0;
  static constexpr Control kStatusFlags = 0;
  static Control control() { return kDefault; }
  static void set_control(Control /*value*/) {}
#endif

  bool differs() const { return (saved_ & ~kStatusFlags) != kDefault; }

  Control saved_;
};

}  // namespace fakelowp
