# SPDX-License-Identifier: MIT

gmm_objects := $(call objects,$(wildcard tools/gmm/*.c))

$(gmm_objects): private FLAGS += $(JANSSON_FLAGS)
$(O)/obj/tools/gmm/trace_plot.o: tools/gmm/trace_plot.html tools/gmm/trace_plot.js
$(O)/bin/gmm: private LIBS += $(LINK_LIBGMM) $(JANSSON_LIBS)
$(O)/bin/gmm: $(gmm_objects) $(LIBGMM)
	$(link)

all: $(O)/bin/gmm
