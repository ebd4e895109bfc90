// AVX-512 without VNNI, as on Skylake. It has the float kernels of the VNNI set, and the integer
// kernels of AVX2, of which it widens those that whole models spend their time in.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_AVX512

#define FLP_PRIMITIVES "kernels/simd/avx512bw.h"
#include "kernels/x86/avx512_target.h"
// The kernels have to come after those definitions.
#include "kernels/generic/bands.h"
#include "kernels/generic/int4.h"
#include "kernels/generic/int8_tiles.h"
#include "kernels/generic/integer_attention.h"
#include "kernels/generic/quantize.h"
#include "kernels/generic/rotate.h"
#include "kernels/x86/split_sums.h"

FLP_BEGIN_SET_CODE

// Around the assembly in `dot_words`, GCC copies each sum of a narrow tile in and out of another
// register. With 32 registers, it does better by itself.
struct PlainPairSums {
  U32 sums = {};

  FLP_INLINE void add(U32 a, U32 b) { sums += as<U32>(_mm512_madd_epi16(raw(a), raw(b))); }
  FLP_INLINE U32 total() const { return sums; }
};

FLP_END_SET_CODE

namespace fakelowp {
namespace {

constexpr Tuning kRotated = {.tile = {6, 2}, .products_per_cycle = 45};
constexpr Tuning kBands = {.tile = {6, 2}, .products_per_cycle = 45};

struct Avx512Bw {
  static constexpr Tuning kAttention = {.tile = {8, 2}, .products_per_cycle = 28};
};

}  // namespace

KernelSet avx512bw_kernels() {
  KernelSet set = avx512_kernels();
  set.name = "avx512bw";
  set.integer = avx2_kernels().integer;
  set.integer.measure_row = measure_row;
  set.integer.quantize_bytes = quantize_bytes;
  set.integer.quantize_bands = quantize_bands;
  set.integer.rotate_row = rotate_row;
  set.integer.rotate_quads = rotate_quads;
  set.integer.multiply_bands = {multiply_sums<BandSums<kBands.tile>>, kBands};
  set.integer.multiply_rotated = {multiply_scaled<SplitSums<kRotated.tile>>, kRotated};
  set.integer.winograd = {};  // which has only half as wide a tile
  set.integer.multiply_codes = multiply_codes;
  set.integer.expand_codes = expand_codes;
  set.attention = attention_kernels<Avx512Bw, PlainPairSums>();
  return set;
}

}  // namespace fakelowp

#endif
