#include "base/cpu_features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace fakelowp {
namespace {

struct Leaf {
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Leaf cpuid(uint32_t number, uint32_t subleaf = 0) {
  Leaf leaf;
  __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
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
constexpr uint32_t kMatrixRegisters = 0x60000;

// Linux wants to be asked, since these registers make each signal's stack frame 8 KB larger.
bool system_grants_matrices() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023;
  constexpr int kMatrixData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kMatrixData) == 0;
#else
  return false;
#endif
}

bool is_amd_with_avx512() { return cpuid(0).ebx == signature_AMD_ebx && cpu_has_avx512(); }

// The sum of the base and the extended family.
uint32_t family() {
  const uint32_t signature = cpuid(1).eax;
  return (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
}

}  // namespace

bool cpu_has_avx2() {
  static const bool kHasAvx2 = system_saves(kYmmRegisters) &&
                               has_all(cpuid(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
                               has_all(cpuid(7).ebx, bit_AVX2);
  return kHasAvx2;
}

bool cpu_has_avx_vnni() {
  constexpr uint32_t kAvxVnni = 1U << 4;
  const uint32_t last_subleaf = cpuid(7).eax;
  return cpu_has_avx2() && last_subleaf >= 1 && has_all(cpuid(7, 1).eax, kAvxVnni);
}

bool cpu_has_avx512() {
  return cpu_has_avx2() && system_saves(kZmmRegisters) &&
         has_all(cpuid(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

bool cpu_has_avx512_vnni() {
  constexpr uint32_t kVnni = 1U << 11;
  return cpu_has_avx512() && has_all(cpuid(7).ecx, kVnni);
}

bool cpu_has_amx() {
  constexpr uint32_t kTilesAndInt8 = 3U << 24;
  static const bool kHasAmx = cpu_has_avx512_vnni() && has_all(cpuid(7).edx, kTilesAndInt8) &&
                              system_saves(kMatrixRegisters) && system_grants_matrices();
  return kHasAmx;
}

bool cpu_is_intel() {
  static const bool kIsIntel = cpuid(0).ebx == signature_INTEL_ebx;
  return kIsIntel;
}

bool cpu_is_zen_4() {
  // Zen 3 is of the same family, but has no AVX-512.
  static const bool kIsZen4 = is_amd_with_avx512() && family() == 0x19;
  return kIsZen4;
}

bool reads_one_stream_best() {
  static const bool kIsRecentAmd = is_amd_with_avx512();
  return kIsRecentAmd;
}

}  // namespace fakelowp

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool fakelowp::cpu_has_neon_dot() {
  constexpr unsigned long kAsimdDot = 1UL << 20;
  return (getauxval(AT_HWCAP) & kAsimdDot) != 0;
}

bool fakelowp::cpu_has_neon_i8mm() {
  constexpr unsigned long kI8mm = 1UL << 13;
  return cpu_has_neon_dot() && (getauxval(AT_HWCAP2) & kI8mm) != 0;
}

#elif defined(__aarch64__)

// Without Linux to ask, a set is used if the compiler targets it anyway. Every Apple processor that
// runs macOS has the dot products.
bool fakelowp::cpu_has_neon_i8mm() {
#ifdef __ARM_FEATURE_MATMUL_INT8
  return true;
#else
  return false;
#endif
}

bool fakelowp::cpu_has_neon_dot() {
#ifdef __ARM_FEATURE_DOTPROD
  return true;
#else
  return false;
#endif
}
#endif

#if !defined(__x86_64__)
bool fakelowp::cpu_is_intel() { return false; }
bool fakelowp::cpu_is_zen_4() { return false; }
bool fakelowp::reads_one_stream_best() { return false; }
#endif
