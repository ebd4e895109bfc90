# Builds the torch-free core with the tester or the fuzzer. scripts/test_isas.sh picks the flags.
# Usage: make -f tests/native/Makefile OUT=folder CXX=compiler FLAGS=flags folder/tester
# CORE_OUT can name a folder where the core has been compiled already.

CORE_OUT ?= $(OUT)
CORE := $(filter-out csrc/ops/%,$(wildcard csrc/kernels/*/*.cpp csrc/*/*.cpp))
CORE_OBJECTS := $(CORE:%.cpp=$(CORE_OUT)/%.o)
OBJECTS := $(CORE_OBJECTS) $(addprefix $(OUT)/tests/native/,schemes.o layer_kinds.o primitives.o programs.o)
COMMON := -std=c++20 -ffp-contract=off -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers -pthread -Icsrc $(FLAGS)

$(OUT)/tester: $(OBJECTS) $(OUT)/tests/native/tester.o
	$(CXX) $(COMMON) $^ -o $@

$(OUT)/fuzzer: $(OBJECTS) $(OUT)/tests/native/fuzzer.o
	$(CXX) $(COMMON) -fsanitize=fuzzer $^ -o $@

# The operators too, for which TORCH has to name torch's folder.
$(OUT)/operators.so: $(CORE_OBJECTS) $(OUT)/csrc/ops/all.o
	$(CXX) $(COMMON) -shared $^ -L$(TORCH)/lib -lc10 -ltorch_cpu -o $@

$(OUT)/csrc/ops/all.o: COMMON += -isystem $(TORCH)/include -isystem $(TORCH)/include/torch/csrc/api/include

ifneq ($(findstring FAKELOWP_EMULATE_VNNI,$(FLAGS)),)
$(addprefix $(OUT)/csrc/kernels/x86/,amx.o avx512.o avx_vnni.o): \
	COMMON += -mavx2 -mfma -mf16c -Wno-ignored-attributes \
	-include tests/native/emulated_vnni.h
# This set has no VNNI to emulate, and is not run here, so it is compiled for the real instructions.
$(OUT)/csrc/kernels/x86/avx512bw.o: COMMON += -UFAKELOWP_EMULATE_VNNI
endif
ifneq ($(findstring FAKELOWP_SANITIZING,$(FLAGS)),)
$(OUT)/csrc/kernels/x86/amx.o: COMMON += -include tests/native/emulated_amx.h
endif

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(COMMON) -MMD -MP -c $< -o $@

-include $(wildcard $(OUT)/*/*/*.d $(OUT)/*/*/*/*.d)
