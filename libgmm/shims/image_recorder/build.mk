# SPDX-License-Identifier: MIT
# The image recorder, for LD_PRELOAD.

ifneq ($(NVCC),)
RECORDER := $(O)/lib/libgmm_record.so
recorder_objects := $(call objects,$(wildcard libgmm/shims/image_recorder/*.c))

$(recorder_objects): private FLAGS += $(INTERCEPT_FLAGS) -iquote libgmm/device/cuda
$(RECORDER): private LIBS += $(INTERCEPT_LIBS)
$(RECORDER): $(recorder_objects) $(intercept_objects)
	$(link)

all: $(RECORDER)
endif
