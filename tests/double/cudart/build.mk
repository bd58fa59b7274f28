# SPDX-License-Identifier: GPL-2.0
# The stand-in for the CUDA runtime, for scripts/on-double. It needs the toolkit 13.

ifneq ($(NVCC),)
CUDART := $(O)/tests/double/cudart/libcudart.so.13
cudart_objects := $(call objects,$(wildcard tests/double/cudart/*.c))
cudart_calls = $(sort $(shell cat $(addprefix $(or $(CUDA_INCLUDE),/usr/include)/,cuda_runtime_api.h \
	       cuda_profiler_api.h) | sed -n 's/.*CUDARTAPI \(cuda[A-Za-z0-9_]*\).*/\1/p'))

$(cudart_objects): private FLAGS += $(CUDA_FLAGS)
$(O)/obj/tests/double/cudart/missing.o: private FLAGS += '-DCALLS=$(foreach name,$(cudart_calls),MISSING($(name)))'

# Some programs open the name without a version.
$(CUDART): private LIBS += -shared -Wl,-soname,libcudart.so.13,-z,nodelete \
			   -Wl,--version-script,tests/double/cudart/libcudart.map $(DOUBLE) \
			   -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/..'
$(CUDART): $(cudart_objects) $(O)/tests/double/libcuda.so.1 tests/double/cudart/libcudart.map
	$(link)
	$(Q)ln -sf $(@F) $(@D)/libcudart.so

endif

cudart: $(CUDART)
.PHONY: cudart
