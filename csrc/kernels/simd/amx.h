// Intel's matrix unit, AMX. It has eight registers, each of up to 16 rows of 64 bytes.
//
// These are assembly, because GCC's intrinsics do not say that they touch memory.
#pragma once

#include <cstdint>

#include "kernels/simd/target.h"

FLP_BEGIN_SET_CODE

constexpr int64_t kMatrixRows = 16;
constexpr int64_t kMatrixRowBytes = 64;

// The size of each register, as the processor reads it.
struct alignas(64) MatrixShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifdef FAKELOWP_EMULATE_AMX
#define FLP_AMX(call, ...) emulated::call
#else
#define FLP_AMX(call, ...) asm volatile(__VA_ARGS__)
#endif

// Sets the unit up, and leaves it as it was found. llama.cpp sets it up only once for each thread,
// and would crash if we changed that.
class MatrixUnit {
 public:
  FLP_INLINE explicit MatrixUnit(const MatrixShapes& shapes) {
    FLP_AMX(sttilecfg(found_.row_bytes, found_.rows), "sttilecfg %0" : "=m"(found_));
    set_up(shapes);
  }
  FLP_INLINE ~MatrixUnit() { set_up(found_); }  // a palette of 0 frees the unit
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

 private:
  FLP_INLINE static void set_up(const MatrixShapes& shapes) {
    FLP_AMX(ldtilecfg(shapes.row_bytes, shapes.rows), "ldtilecfg %0" : : "m"(shapes));
  }

  MatrixShapes found_;
};

template <int kRegister>
FLP_INLINE void clear_matrix() {
  FLP_AMX(tilezero(kRegister), "tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister>
FLP_INLINE void load_matrix(const void* first, int64_t stride) {
  FLP_AMX(tileloadd(kRegister, first, stride), "tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kRegister),
          "r"(first), "r"(stride) : "memory");
}

// The same, for data that should not push anything out of L1.
template <int kRegister>
FLP_INLINE void stream_matrix(const void* first, int64_t stride) {
  FLP_AMX(tileloadd(kRegister, first, stride), "tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(kRegister),
          "r"(first), "r"(stride) : "memory");
}

template <int kRegister>
FLP_INLINE void store_matrix(void* first, int64_t stride) {
  FLP_AMX(tilestored(kRegister, first, stride), "tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kRegister),
          "r"(first), "r"(stride) : "memory");
}

// sums[m][n] += x[m][k] * weights[k / 4][n][k % 4], for uint8 x and int8 weights. The sums wrap.
template <int kSums, int kX, int kWeights>
FLP_INLINE void multiply_matrices() {
  FLP_AMX(tdpbusd(kSums, kX, kWeights), "tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums),
          "i"(kX), "i"(kWeights));
}

FLP_END_SET_CODE
