// contract.h on AVX-512 with VNNI.
#pragma once

#include "kernels/simd/avx512_common.h"
#include "kernels/simd/vnni.h"
