# SPDX-License-Identifier: MIT

gmm_objects := $(call objects,$(wildcard tools/gmm/*.c tools/gmm/*/*.c))
# libstdc++ is for __cxa_demangle(), and is named so that g++ need not be installed.
GMM_LIBS := $(JANSSON_LIBS) -ldw -l:libstdc++.so.6 -ldl

$(gmm_objects): private FLAGS += -iquote tools/gmm -iquote libgmm/shims/watch $(JANSSON_FLAGS) \
	$(shell $(PKG_CONFIG) --cflags libdw)
$(O)/obj/tools/gmm/trace/plot.o: tools/gmm/trace/plot.html tools/gmm/trace/plot.js
# Link-time optimisation does not see the symbols of top-level assembly.
$(O)/obj/tools/gmm/trace/plot.o: private override CFLAGS += -fno-lto
$(O)/bin/gmm: private LIBS += $(LINK_LIBGMM) $(GMM_LIBS)
$(O)/bin/gmm: $(gmm_objects) $(LIBGMM)
	$(link)

all: $(O)/bin/gmm
