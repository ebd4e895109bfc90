# Builds the torch-free core with the tester or the fuzzer. scripts/test_isas.sh picks the flags.
# Usage: make -f tests/native/Makefile OUT=folder CXX=compiler FLAGS=flags folder/tester

CORE := $(filter-out csrc/ops/%,$(wildcard csrc/kernels/*/*.cpp csrc/*/*.cpp))
CORE += tests/native/schemes.cpp tests/native/layer_kinds.cpp
OBJECTS := $(CORE:%.cpp=$(OUT)/%.o)
COMMON := -std=c++20 -ffp-contract=off -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers -pthread -Icsrc $(FLAGS)

$(OUT)/tester: $(OBJECTS) $(OUT)/tests/native/tester.o
	$(CXX) $(COMMON) $^ -o $@

$(OUT)/fuzzer: $(OBJECTS) $(OUT)/tests/native/fuzzer.o
	$(CXX) $(COMMON) -fsanitize=fuzzer $^ -o $@

ifneq ($(findstring FAKELOWP_EMULATE_VNNI,$(FLAGS)),)
$(OUT)/csrc/kernels/x86/avx512.o $(OUT)/csrc/kernels/x86/avx_vnni.o: \
	COMMON += -mavx2 -mfma -mf16c -Wno-ignored-attributes \
	-include tests/native/emulated_vnni.h
endif

$(OUT)/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(COMMON) -MMD -MP -c $< -o $@

-include $(OBJECTS:.o=.d) $(OUT)/tests/native/tester.d $(OUT)/tests/native/fuzzer.d
