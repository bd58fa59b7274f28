# SPDX-License-Identifier: GPL-2.0
# The host's casts without the rest of the library, so that a cross compiler can build them.

$(O)/obj/tests/cast/units.o: private FLAGS += -Ilibgmm
$(O)/tests/cast/units: private LIBS += -lm
$(O)/tests/cast/units: $(call objects,tests/cast/units.c tests/cast/exact.c \
		       $(patsubst %,libgmm/device/host/%.c,cast portable avx2 neon))
	$(link)

tests: $(O)/tests/cast/units
