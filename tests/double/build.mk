# SPDX-License-Identifier: GPL-2.0
# The CUDA test double, which is never installed.

ifneq ($(NVCC),)
DOUBLE := $(O)/tests/double/libcuda.so.1

double_objects := $(call objects,$(wildcard tests/double/driver/*.c))
double_twins := $(patsubst %.c,$(O)/obj/%.twin.o,$(wildcard libgmm/device/cuda/*kernels.c \
		libgmm/examples/*/*kernels.c tests/*/*kernels.c tests/double/*/*kernels.c \
		tools/bench/*kernels.c))

$(double_objects): private FLAGS += $(CUDA_FLAGS)

# A twin's faults are the GPU's, so they go to the double and not to a sanitizer.
$(O)/obj/%.twin.o: %.c $(SETTINGS)
	$(call step,TWIN)
	$(Q)$(CXX) -x c++ -std=gnu++17 -include tests/double/driver/shim.h $(WARNINGS) $(FLAGS) \
		-Ilibgmm $(CPPFLAGS) -O2 -g -fno-exceptions -ffp-contract=off \
		-fsanitize=alignment -fsanitize-undefined-trap-on-error -MMD -MP -c -o $@ $<

# It stays loaded after dlclose(), as its fork handler and its counters must.
DOUBLE_LIBS := -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete -lm -ldl -lzstd \
	       -Wl,--version-script,tests/double/driver/libcuda.map
$(DOUBLE): private LIBS += $(DOUBLE_LIBS)
$(DOUBLE): $(double_objects) $(double_twins) tests/double/driver/libcuda.map
	$(link)

# The same driver, but it runs libgmm's kernels from the PTX in their image.
ptx_double := $(O)/tests/double/ptx/libcuda.so.1
ptx_twins := $(O)/obj/libgmm/device/cuda/kernels.ptx

$(ptx_twins).c: $(O)/obj/libgmm/device/cuda/kernels.fatbin tests/double/ptx/translate.py
	$(call step,PTX)
	$(Q)python3 -B tests/double/ptx/translate.py $< >$@

$(ptx_twins).o: $(ptx_twins).c tests/double/ptx/ptx.h tests/double/driver/emulated_kernel.h $(SETTINGS)
	$(call step,CC)
	$(Q)$(CC) -std=gnu11 -fPIC -O1 -Itests/double -c -o $@ $<

$(ptx_double): private LIBS += $(DOUBLE_LIBS)
$(ptx_double): $(double_objects) $(ptx_twins).o tests/double/driver/libcuda.map \
	       $(filter-out $(O)/obj/libgmm/device/%,$(double_twins))
	$(link)

ptx-double: $(ptx_double)

include scripts/lib/kselftest.mk

# The harness gives a fixture's functions no prototypes.
double_strict := $(O)/obj/tests/double/strict.o
$(double_strict): private FLAGS += $(CUDA_FLAGS) $(KSELFTEST_FLAGS) -Wno-missing-prototypes

# Named by path, since -lcuda may find the toolkit's stub. The old kind of rpath is the one
# that LD_LIBRARY_PATH cannot override with a real driver.
$(O)/tests/double/strict: private LIBS += $(DOUBLE) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN'
$(O)/tests/double/strict: $(double_strict) $(O)/obj/tests/double/strict_kernels.image.o $(DOUBLE)
	$(link)

double: $(DOUBLE)
tests: $(DOUBLE) $(O)/tests/double/strict
.PHONY: double ptx-double
endif
