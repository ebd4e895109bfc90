// contract.h on AVX-512 without VNNI.
#pragma once

#include "kernels/simd/avx512_common.h"
#include "kernels/simd/x86_pairs.h"
