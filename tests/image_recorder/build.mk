# SPDX-License-Identifier: GPL-2.0
# The recorder's client, and a driver that takes any image. test_recorder.py runs them.

ifneq ($(NVCC),)
lenient := $(O)/tests/image_recorder/libcuda.so.1

$(call objects,tests/image_recorder/client.c tests/image_recorder/lenient.c): \
	private FLAGS += $(CUDA_FLAGS) -iquote libgmm/device/cuda

$(lenient): private LIBS += -shared -Wl,-soname,libcuda.so.1,-Bsymbolic -ldl
$(lenient): $(O)/obj/tests/image_recorder/lenient.o
	$(link)

# It has no rpath: a test chooses between that driver and the double.
$(O)/tests/image_recorder/client: private LIBS += $(lenient) -ldl
$(O)/tests/image_recorder/client: $(O)/obj/tests/image_recorder/client.o $(lenient)
	$(link)

tests recorder-tests: $(O)/tests/image_recorder/client $(O)/lib/libgmm_record.so
.PHONY: recorder-tests
endif
