#include "base/cpu_features.h"

#if defined(__x86_64__)
#include <cpuid.h>

#include <cstdint>

namespace fakelowp {
namespace {

struct Leaf {
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Leaf cpuid(uint32_t number) {
  Leaf leaf;
  __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

// Whether the operating system saves these register files on a context switch.
bool system_saves(uint32_t register_files) {
  if (!has_all(cpuid(1).ecx, bit_OSXSAVE)) return false;
  uint32_t low = 0;
  uint32_t high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, register_files);
}

constexpr uint32_t kYmmRegisters = 0x06;
constexpr uint32_t kZmmRegisters = 0xE0;

}  // namespace

bool cpu_has_avx2() {
  return system_saves(kYmmRegisters) && has_all(cpuid(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
         has_all(cpuid(7).ebx, bit_AVX2);
}

bool cpu_has_avx512() {
  constexpr uint32_t kVnni = 1U << 11;
  return cpu_has_avx2() && system_saves(kZmmRegisters) && has_all(cpuid(7).ecx, kVnni) &&
         has_all(cpuid(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

}  // namespace fakelowp

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool fakelowp::cpu_has_neon_dot() {
  constexpr unsigned long kAsimdDot = 1UL << 20;
  return (getauxval(AT_HWCAP) & kAsimdDot) != 0;
}

#elif defined(__aarch64__)

// Every Apple processor that runs macOS has it. Elsewhere there is no one to ask.
bool fakelowp::cpu_has_neon_dot() {
#ifdef __ARM_FEATURE_DOTPROD
  return true;
#else
  return false;
#endif
}
#endif
