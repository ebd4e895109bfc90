#pragma once

namespace fakelowp {

// Each is true when both the processor and the operating system support the instructions.
bool cpu_has_avx2();  // with FMA and F16C
bool cpu_has_avx_vnni();
bool cpu_has_avx512();  // F, BW, DQ and VL
bool cpu_has_avx512_vnni();
bool cpu_has_amx();  // its int8 products; Linux is asked for them on the first call
bool cpu_has_neon_dot();
bool cpu_has_neon_i8mm();

// These three choose only how weights are fetched.
bool cpu_is_intel();
bool cpu_is_zen_4();
// Whether a core does best to read its weights in order. Zen 4 and 5 do. Zen 3 and Ice Lake read
// 1.4 and 1.3 times as fast from several places at once.
bool reads_one_stream_best();

}  // namespace fakelowp
