// contract.h on AVX2 with AVX-VNNI.
#pragma once

#include "kernels/simd/avx2_common.h"
#include "kernels/simd/vnni.h"
