# SPDX-License-Identifier: GPL-2.0

$(O)/tests/checkpoints/resave: private LIBS += -L$(O)/lib -lgmm -Wl,-rpath,'$$ORIGIN/../../lib'
$(O)/tests/checkpoints/resave: $(O)/obj/tests/checkpoints/resave.o $(LIBGMM)
	$(link)

tests save-tests: $(O)/tests/checkpoints/resave
.PHONY: save-tests
