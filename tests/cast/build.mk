# SPDX-License-Identifier: GPL-2.0

# The host's casts without the rest of the library, so that a cross compiler can build them.
$(O)/obj/tests/cast/isa.o: private FLAGS += -Ilibgmm
$(O)/tests/cast/isa: private LIBS += -lm
$(O)/tests/cast/isa: $(call objects,tests/cast/isa.c tests/cast/exact.c \
		       $(patsubst %,libgmm/device/host/%.c,cast cast_portable cast_avx2 cast_neon))
	$(link)

$(O)/tests/cast/cast_file: private LIBS += -L$(O)/lib -lgmm -Wl,-rpath,'$$ORIGIN/../../lib'
$(O)/tests/cast/cast_file: $(O)/obj/tests/cast/cast_file.o $(LIBGMM)
	$(link)

tests cast-tests: $(O)/tests/cast/isa $(O)/tests/cast/cast_file
.PHONY: cast-tests
