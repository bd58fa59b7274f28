# SPDX-License-Identifier: MIT

gmmstat_packages := libnl-genl-3.0
gmmstat_objects := $(call objects,$(wildcard tools/gmmstat/*.c))

$(gmmstat_objects): private FLAGS += -Ikmod/uapi \
	$(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --cflags $(gmmstat_packages)))

$(O)/bin/gmmstat: private LIBS += $(LINK_LIBGMM) $(shell $(PKG_CONFIG) --libs $(gmmstat_packages))
$(O)/bin/gmmstat: $(gmmstat_objects) $(LIBGMM)
	$(link)

all: $(O)/bin/gmmstat
