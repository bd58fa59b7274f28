# SPDX-License-Identifier: MIT
# The image recorder, for LD_PRELOAD. It links neither libgmm nor the driver.

ifneq ($(NVCC),)
RECORDER := $(O)/lib/libgmm_record.so
recorder_objects := $(call objects,$(wildcard libgmm/shims/image_recorder/*.c))

$(recorder_objects): private FLAGS += $(CUDA_FLAGS) -iquote libgmm/device/cuda -fvisibility=hidden
# A sanitizer calls dlsym() before it is ready to check anything.
$(O)/obj/libgmm/shims/image_recorder/dlsym.o: private SANITIZERS :=

$(RECORDER): private LIBS += -shared -Wl,-soname,libgmm_record.so,-Bsymbolic,-z,nodelete -ldl
$(RECORDER): $(recorder_objects)
	$(link)

all: $(RECORDER)
endif
