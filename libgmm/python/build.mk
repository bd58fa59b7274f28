# SPDX-License-Identifier: MIT

# Python's own symbols stay undefined, for the interpreter that loads it.
$(O)/lib/libgmm_python.so: private LIBS += -shared -L$(O)/lib -lgmm -Wl,-rpath,'$$ORIGIN'
$(O)/lib/libgmm_python.so: $(call objects,libgmm/python/bridge.c libgmm/python/snapshot.c) $(LIBGMM)
	$(link)

all: $(O)/lib/libgmm_python.so
