# SPDX-License-Identifier: GPL-2.0
# The seeds' writer belongs to an ordinary build. tests/fuzz/run makes one for "fuzzers".

fuzz_seeds := $(O)/tests/fuzz/seeds
fuzzers := $(addprefix $(O)/tests/fuzz/,safetensors torch index manifest graph trace counters)

$(O)/obj/tests/fuzz/%.o: private FLAGS += $(LIB_FLAGS)

$(fuzz_seeds): private LIBS += -L$(O)/lib -lgmm -ldl $(MINIZIP_LIBS) -lz \
	       -Wl,-rpath,'$$ORIGIN/../../lib'
ifneq ($(NVCC),)
$(O)/obj/tests/fuzz/seeds.o: private FLAGS += -DHAVE_IMAGE
$(fuzz_seeds): private LIBS += $(DOUBLE)
$(fuzz_seeds): $(O)/obj/tests/graph_import/client.o $(O)/obj/tests/graph_import/import_kernels.image.o \
	       $(DOUBLE) | $(RECORDER)
endif
.SECONDEXPANSION:
$(fuzz_seeds): $(O)/obj/tests/fuzz/seeds.o $$(lib_test_support) $(LIBGMM)
	$(link)

$(fuzzers): private LIBS += -fsanitize=fuzzer $(LIB_LIBS)
$(fuzzers): $(O)/%: $(O)/obj/%.o $(O)/obj/tests/fuzz/common.o $(lib_objects) $(lib_images)
	$(link)

$(filter-out %/counters %/torch,$(fuzzers)): $(O)/obj/tests/fuzz/mutate.o
$(filter %/safetensors %/torch %/index %/manifest,$(fuzzers)): $(O)/obj/tests/fuzz/checkpoint.o
$(O)/tests/fuzz/graph: $(call objects,$(wildcard $(patsubst %,tools/gmm/%.c, \
		       $(addprefix graph/,show dot layout) output path progress signals)))
# What the mutator compares says nothing about the library.
$(O)/obj/tests/fuzz/mutate.o: private SANITIZERS :=

tests: $(fuzz_seeds)
fuzzers: $(fuzzers)
.PHONY: fuzzers
