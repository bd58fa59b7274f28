# SPDX-License-Identifier: GPL-2.0
# Imported graphs. The tests capture with the driver API, from whichever driver the loader finds.

ifneq ($(NVCC),)
import_tests := $(patsubst %.c,$(O)/%,$(wildcard tests/import/*_test.c))
import_loader := $(O)/tests/import/loader

$(O)/obj/tests/import/%.o: private FLAGS += $(CUDA_FLAGS)
$(O)/obj/tests/import/built.o: private FLAGS += $(LIB_FLAGS)
$(O)/obj/tests/import/%_test.o: private FLAGS += $(KSELFTEST_FLAGS) -Wno-missing-prototypes
$(O)/tests/import/%: private LIBS += -L$(O)/lib -lgmm -ldl -Wl,-rpath,'$$ORIGIN/../../lib'

$(import_loader): $(O)/obj/tests/import/loader.o $(LIBGMM)
	$(link)

.SECONDEXPANSION:
$(import_tests): private LIBS += $(DOUBLE)
$(import_tests): $(O)/%: $(O)/obj/%.o $(O)/obj/tests/import/client.o \
			 $(O)/obj/tests/import/import_kernels.image.o $$(lib_test_support) $(LIBGMM) \
			 $(DOUBLE) | $(RECORDER) $(import_loader)
	$(link)

$(O)/tests/import/reload_test: $(O)/obj/tests/import/built.o

tests lib-tests: $(import_tests)
endif
