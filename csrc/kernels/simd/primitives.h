// The primitives of the set that is being compiled. contract.h says what each does.
#pragma once

#include "kernels/simd/contract.h"
#include "kernels/simd/target.h"
#include "kernels/simd/vector.h"
#include FLP_PRIMITIVES
