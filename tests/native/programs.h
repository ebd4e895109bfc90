// The drivers that only a traced program calls, run by a team as a program runs them.
#pragma once

#include "drivers/any_product.h"
#include "schemes.h"

namespace fakelowp::testing {

Run run_fused_linear(AnyProduct (*open)(Packed));
void run_padded_attention(const Cpu& cpu, Packed packed, const Operands& operands);
void run_integer_attention(const Cpu& cpu, Packed packed, const Operands& operands);
void run_long_cache(const Cpu& cpu, Packed packed, const Operands& operands);
void run_token_choice(const Cpu& cpu, Packed packed, const Operands& operands);

}  // namespace fakelowp::testing
