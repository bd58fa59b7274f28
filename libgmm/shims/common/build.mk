# SPDX-License-Identifier: MIT
# What the shims for LD_PRELOAD share. They link neither libgmm nor the driver.

intercept_objects := $(call objects,$(wildcard libgmm/shims/common/*.c))
INTERCEPT_FLAGS := $(CUDA_FLAGS) -iquote libgmm/shims/common -fvisibility=hidden
INTERCEPT_LIBS = -shared -Wl,-soname,$(@F),-Bsymbolic,-z,nodelete -ldl

$(intercept_objects): private FLAGS += $(INTERCEPT_FLAGS)
# A sanitizer calls dlsym() before it is ready to check anything.
$(O)/obj/libgmm/shims/common/dlsym.o: private SANITIZERS :=
# Link-time optimisation does not see the symbols of top-level assembly.
$(O)/obj/libgmm/shims/common/dlsym.o: private override CFLAGS += -fno-lto
