# SPDX-License-Identifier: GPL-2.0

$(O)/tests/commands/resave: private LIBS += -L$(O)/lib -lgmm -Wl,-rpath,'$$ORIGIN/../../lib'
$(O)/tests/commands/resave: $(O)/obj/tests/commands/resave.o $(LIBGMM)
	$(link)

tests save-tests: $(O)/tests/commands/resave
.PHONY: save-tests
