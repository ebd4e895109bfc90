// contract.h on AVX2, with FMA and F16C.
#pragma once

#include "kernels/simd/avx2_common.h"
#include "kernels/simd/x86_pairs.h"
