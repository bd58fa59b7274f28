# SPDX-License-Identifier: GPL-2.0
# The library's tests. Each runs on the backend that GMM_DEVICE names.

include scripts/lib/kselftest.mk

lib_tests := $(patsubst tests/lib/%.c,$(O)/tests/lib/%,$(wildcard tests/lib/*_test.c))
lib_test_support := $(call objects,tests/kmod/util.c $(addprefix tests/lib/,support.c \
		    double_control.c host_memory.c scratch.c test_kernels.c))
ifneq ($(NVCC),)
lib_test_support += $(O)/obj/tests/lib/test_kernels.image.o
$(O)/obj/tests/lib/support.o: private FLAGS += -DHAVE_IMAGE
endif

# The harness defines a fixture's functions without prototypes.
$(O)/obj/tests/lib/%_test.o: private FLAGS += $(KSELFTEST_FLAGS) -Wno-missing-prototypes
$(O)/tests/lib/%: private LIBS += -L$(O)/lib -lgmm -ldl \
				  -Wl,-rpath,'$$ORIGIN/../../lib:$$ORIGIN/../lib'
$(lib_tests): $(O)/tests/lib/%: $(O)/obj/tests/lib/%.o $(lib_test_support) $(LIBGMM)
	$(link)

# These reuse the module's hazards and its stress test.
$(O)/tests/lib/hazards_test $(O)/tests/lib/rcache_hazards_test: \
	 $(call objects,tests/kmod/hazards.c tests/kmod/trials.c)
$(O)/tests/lib/module_test: $(call objects,tests/kmod/stress.c)

$(O)/tests/lib/cast_test: $(call objects,tests/cast/exact.c)
$(O)/tests/lib/cast_test $(O)/tests/lib/fragmentation_test: private LIBS += -lm

$(O)/tests/lib/trace_record_test: private LIBS += $(JANSSON_LIBS)

# These save through disk.c, which injects faults into file system calls.
$(patsubst %,$(O)/tests/lib/%_test,async bulk commit concurrent damage save writer): \
	$(call objects,tests/lib/disk.c tests/lib/saved.c)

# This one tests internal functions, so it is linked with the library's objects.
$(O)/obj/tests/lib/internal_test.o: private FLAGS += $(LIB_FLAGS)
$(O)/tests/lib/internal_test: private LIBS += $(LIB_LIBS)
$(O)/tests/lib/internal_test: $(lib_objects) $(lib_images)

tests lib-tests: $(lib_tests)
.PHONY: lib-tests
