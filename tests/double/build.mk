# SPDX-License-Identifier: GPL-2.0
# The CUDA test double, which is never installed.

ifneq ($(NVCC),)
DOUBLE := $(O)/tests/double/libcuda.so.1

double_objects := $(call objects,$(wildcard tests/double/driver/*.c))
double_emulated := $(patsubst %.c,$(O)/obj/%.emulated.o,$(wildcard libgmm/device/cuda/*kernels.c \
		libgmm/examples/*/*kernels.c tests/*/*kernels.c tests/double/*/*kernels.c \
		tools/bench/*kernels.c))

$(double_objects): private FLAGS += $(CUDA_FLAGS)

# An emulated kernel's faults stand for the GPU's, so the double handles them, not a sanitizer.
$(O)/obj/%.emulated.o: %.c $(SETTINGS)
	$(call step,CXX)
	$(Q)$(CXX) -x c++ -std=gnu++17 -include tests/double/driver/shim.h $(WARNINGS) $(FLAGS) \
		-Ilibgmm $(CPPFLAGS) -O2 -g -fno-exceptions -ffp-contract=off \
		-fsanitize=alignment -fsanitize-undefined-trap-on-error -MMD -MP -c -o $@ $<

# It stays loaded after dlclose(), as its fork handler and its counters must.
DOUBLE_LIBS := -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete -lm -ldl -lzstd \
	       -Wl,--version-script,tests/double/driver/libcuda.map
$(DOUBLE): private LIBS += $(DOUBLE_LIBS)
$(DOUBLE): $(double_objects) $(double_emulated) tests/double/driver/libcuda.map
	$(link)

# The same driver, but it runs libgmm's kernels from their PTX: one for each architecture, since
# they differ in their conversions.
ptx_archs := $(sort 75 $(CUDA_ARCHS))
ptx_shipped := $(sort 75 $(lastword $(CUDA_ARCHS)))
ptx_doubles := $(ptx_archs:%=$(O)/tests/double/ptx/%/libcuda.so.1)
ptx_kernels := $(O)/obj/libgmm/device/cuda/kernels

$(ptx_shipped:%=$(ptx_kernels).ptx%.c): $(ptx_kernels).ptx%.c: $(ptx_kernels).fatbin \
							       tests/double/ptx/translate.py
	$(call step,PTX)
	$(Q)python3 -B tests/double/ptx/translate.py $< $* >$@

# For the others the image has only machine code. It is a prerequisite in place of the headers.
$(patsubst %,$(ptx_kernels).ptx%.c,$(filter-out $(ptx_shipped),$(ptx_archs))): \
		$(ptx_kernels).ptx%.c: $(ptx_kernels).fatbin tests/double/ptx/translate.py
	$(call step,PTX)
	$(Q)$(NVCC) $(NVCC_FLAGS) -ptx -arch=compute_$* -o $(@:.c=) libgmm/device/cuda/kernels.c
	$(Q)python3 -B tests/double/ptx/translate.py $(@:.c=) $* >$@

$(ptx_archs:%=$(ptx_kernels).ptx%.o): %.o: %.c $(wildcard tests/double/ptx/*.h) \
					   tests/double/driver/emulated_kernel.h $(SETTINGS)
	$(call step,CC)
	$(Q)$(CC) -std=gnu11 -fPIC -O0 -Itests/double -c -o $@ $<

$(ptx_doubles): private LIBS += $(DOUBLE_LIBS)
$(ptx_doubles): $(O)/tests/double/ptx/%/libcuda.so.1: $(double_objects) $(ptx_kernels).ptx%.o \
		tests/double/driver/libcuda.map \
		$(filter-out $(O)/obj/libgmm/device/%,$(double_emulated))
	$(link)

$(O)/tests/double/ptx/cvt_test: tests/double/ptx/cvt_test.cpp tests/double/ptx/cvt.h $(SETTINGS)
	$(call step,CXX)
	$(Q)$(CXX) -std=gnu++17 $(WARNINGS) $(CUDA_FLAGS) -O1 -o $@ $<

ptx-double: $(ptx_doubles) $(O)/tests/double/ptx/cvt_test

include scripts/lib/kselftest.mk

# The harness defines a fixture's functions without prototypes.
double_strict := $(O)/obj/tests/double/strict.o
$(double_strict): private FLAGS += $(CUDA_FLAGS) $(KSELFTEST_FLAGS) -Wno-missing-prototypes

# Linked by path, since -lcuda may find the toolkit's stub. Unlike DT_RUNPATH, DT_RPATH cannot be
# overridden with a real driver through LD_LIBRARY_PATH.
$(O)/tests/double/strict: private LIBS += $(DOUBLE) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN'
$(O)/tests/double/strict: $(double_strict) $(O)/obj/tests/double/strict_kernels.image.o $(DOUBLE)
	$(link)

double: $(DOUBLE)
tests: $(DOUBLE) $(O)/tests/double/strict
.PHONY: double ptx-double
endif
