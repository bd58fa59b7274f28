# SPDX-License-Identifier: MIT

gpt2_objects := $(call objects,$(wildcard libgmm/examples/gpt2/*.c))
$(gpt2_objects): private FLAGS += $(JANSSON_FLAGS) -ffp-contract=off
ifneq ($(NVCC),)
$(gpt2_objects): private FLAGS += -DHAVE_IMAGE
$(O)/examples/gpt2: $(O)/obj/libgmm/examples/gpt2/kernels.image.o
endif

$(O)/examples/gpt2: private LIBS += $(LINK_LIBGMM) $(JANSSON_LIBS) -lm
$(O)/examples/gpt2: $(gpt2_objects) $(LIBGMM)
	$(link)

all: $(O)/examples/gpt2
