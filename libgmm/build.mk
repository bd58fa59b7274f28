# SPDX-License-Identifier: MIT

SONAME := libgmm.so.0

lib_sources := $(wildcard $(addprefix libgmm/,$(addsuffix /*.c, \
	       core track device device/host storage tensor file graph)))
lib_objects := $(call objects,$(lib_sources))

$(lib_objects): private FLAGS += -Ilibgmm -Ikmod/uapi -fno-semantic-interposition

$(O)/lib/$(SONAME): private LIBS += -shared -Wl,-soname,$(SONAME)
$(O)/lib/$(SONAME): $(lib_objects)
	$(link)

$(LIBGMM): $(O)/lib/$(SONAME)
	$(Q)ln -sf $(SONAME) $@

all: $(LIBGMM)
