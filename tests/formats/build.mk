# SPDX-License-Identifier: GPL-2.0

$(O)/obj/tests/formats/kept.o: private FLAGS += $(KSELFTEST_FLAGS) -Wno-missing-prototypes
$(O)/tests/formats/kept: private LIBS += -L$(O)/lib -lgmm -lz -ldl -Wl,-rpath,'$$ORIGIN/../../lib'
.SECONDEXPANSION:
$(O)/tests/formats/kept: $(O)/obj/tests/formats/kept.o $$(lib_test_support) $(LIBGMM)
	$(link)

tests: $(O)/tests/formats/kept
