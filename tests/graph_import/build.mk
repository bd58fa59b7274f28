# SPDX-License-Identifier: GPL-2.0
# Imported graphs. The tests capture with the driver API, from whichever driver the loader finds.

ifneq ($(NVCC),)
import_tests := $(patsubst %.c,$(O)/%,$(wildcard tests/graph_import/*_test.c))
import_loader := $(O)/tests/graph_import/loader

$(O)/obj/tests/graph_import/%.o: private FLAGS += $(CUDA_FLAGS)
$(O)/obj/tests/graph_import/built.o: private FLAGS += $(LIB_FLAGS)
$(O)/obj/tests/graph_import/%_test.o: private FLAGS += $(KSELFTEST_FLAGS) -Wno-missing-prototypes
$(O)/tests/graph_import/%: private LIBS += -L$(O)/lib -lgmm -ldl -Wl,-rpath,'$$ORIGIN/../../lib'

$(import_loader): $(O)/obj/tests/graph_import/loader.o $(LIBGMM)
	$(link)

.SECONDEXPANSION:
$(import_tests): private LIBS += $(DOUBLE)
$(import_tests): $(O)/%: $(O)/obj/%.o $(O)/obj/tests/graph_import/client.o \
			 $(O)/obj/tests/graph_import/import_kernels.image.o $$(lib_test_support) $(LIBGMM) \
			 $(DOUBLE) | $(RECORDER) $(import_loader)
	$(link)

$(O)/tests/graph_import/reload_test: $(O)/obj/tests/graph_import/built.o

tests lib-tests: $(import_tests)
endif
