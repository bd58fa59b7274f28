# SPDX-License-Identifier: MIT

gmm_objects := $(call objects,$(wildcard tools/gmm/*.c tools/gmm/*/*.c))

$(gmm_objects): private FLAGS += -iquote tools/gmm $(JANSSON_FLAGS)
$(O)/obj/tools/gmm/trace/plot.o: tools/gmm/trace/plot.html tools/gmm/trace/plot.js
$(O)/bin/gmm: private LIBS += $(LINK_LIBGMM) $(JANSSON_LIBS)
$(O)/bin/gmm: $(gmm_objects) $(LIBGMM)
	$(link)

all: $(O)/bin/gmm
