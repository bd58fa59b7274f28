# SPDX-License-Identifier: GPL-2.0

$(O)/tests/save/resave: private LIBS += -L$(O)/lib -lgmm -Wl,-rpath,'$$ORIGIN/../../lib'
$(O)/tests/save/resave: $(O)/obj/tests/save/resave.o $(LIBGMM)
	$(link)

tests save-tests: $(O)/tests/save/resave
.PHONY: save-tests
