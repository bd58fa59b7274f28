# SPDX-License-Identifier: GPL-2.0
# The conformance program. It links no driver, so it runs on whichever the loader finds.

ifneq ($(NVCC),)
conformance_images := tests/conformance/conformance_kernels tests/conformance/variable
conformance_objects := $(call objects,$(filter-out $(conformance_images:=.c), \
		       $(wildcard tests/conformance/*.c)))

$(conformance_objects): private FLAGS += $(CUDA_FLAGS)
$(O)/tests/conformance/conformance: private LIBS += -ldl
$(O)/tests/conformance/conformance: $(conformance_objects) \
				    $(conformance_images:%=$(O)/obj/%.image.o)
	$(link)

tests conformance: $(O)/tests/conformance/conformance
.PHONY: conformance
endif
