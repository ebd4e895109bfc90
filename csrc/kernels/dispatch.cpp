#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>
#include <vector>

#include "base/cpu_features.h"
#include "base/error.h"
#include "kernels/sets.h"

namespace fakelowp {
namespace {

std::string_view wanted_set() {
  const char* name = std::getenv("FAKELOWP_ISA");
  return name != nullptr ? name : "";
}

std::vector<KernelSet> find_kernel_sets() {
  std::vector<KernelSet> sets = {portable_kernels()};
#ifdef FAKELOWP_HAS_AVX2
  if (cpu_has_avx2()) sets.push_back(avx2_kernels());
#endif
#ifdef FAKELOWP_HAS_AVX_VNNI
  if (kEmulatesVnni ? cpu_has_avx2() : cpu_has_avx_vnni()) sets.push_back(avx_vnni_kernels());
#endif
#ifdef FAKELOWP_HAS_AVX512
  if (!kEmulatesVnni && cpu_has_avx512()) sets.push_back(avx512bw_kernels());
  if (kEmulatesVnni ? cpu_has_avx2() : cpu_has_avx512_vnni()) sets.push_back(avx512_kernels());
#endif
#ifdef FAKELOWP_HAS_AMX
  // Asking for the matrix unit affects the whole process, which naming another set avoids.
  const bool wants_another = std::any_of(
      sets.begin(), sets.end(), [](const KernelSet& set) { return set.name == wanted_set(); });
  if (!wants_another && (kEmulatesVnni ? cpu_has_avx2() : cpu_has_amx()))
    sets.push_back(amx_kernels());
#endif
#ifdef FAKELOWP_HAS_NEON
  sets.push_back(neon_kernels());
#endif
#ifdef FAKELOWP_HAS_NEON_DOT
  if (cpu_has_neon_dot()) sets.push_back(neon_dot_kernels());
#endif
#ifdef FAKELOWP_HAS_NEON_I8MM
  if (cpu_has_neon_i8mm()) sets.push_back(neon_i8mm_kernels());
#endif
  return sets;
}

std::atomic<const KernelSet*> chosen = nullptr;

}  // namespace

std::span<const KernelSet> available_kernel_sets() {
  // Never freed: another thread may still be in a kernel while the process exits.
  static const auto* const kSets = new std::vector(find_kernel_sets());
  return *kSets;
}

void use_kernel_set(std::string_view name) {
  std::string names;
  for (const KernelSet& set : available_kernel_sets()) {
    if (set.name == name) return chosen.store(&set);
    names += std::string(names.empty() ? "" : ", ") + set.name;
  }
  fail("FAKELOWP_ISA is '", name, "', expected one that this CPU can run: ", names);
}

const KernelSet& active_kernel_set() {
  if (chosen.load() == nullptr) {
    use_kernel_set(wanted_set().empty() ? available_kernel_sets().back().name : wanted_set());
  }
  return *chosen.load();
}

}  // namespace fakelowp
