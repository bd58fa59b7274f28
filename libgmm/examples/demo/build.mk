# SPDX-License-Identifier: MIT

demo_objects := $(call objects,$(wildcard libgmm/examples/demo/*.c))
ifneq ($(NVCC),)
$(demo_objects): private FLAGS += -DHAVE_IMAGE
$(O)/examples/demo: $(O)/obj/libgmm/examples/demo/kernels.image.o
endif

$(O)/examples/demo: private LIBS += $(LINK_LIBGMM)
$(O)/examples/demo: $(demo_objects) $(LIBGMM)
	$(link)

all: $(O)/examples/demo
