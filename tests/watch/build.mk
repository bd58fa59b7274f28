# SPDX-License-Identifier: GPL-2.0
# The clients of "gmm watch" are one program, which reaches the driver in four ways:
#   linked   links it
#   lookup   finds its functions with cuGetProcAddress()
#   runtime  through the stand-in for the CUDA runtime, which needs the toolkit 13
#   cudart   through NVIDIA's runtime, linked statically as nvcc does. It needs a GPU

ifneq ($(NVCC),)
include scripts/lib/kselftest.mk

W := $(O)/tests/watch
watch_client := $(call objects,tests/watch/client.c tests/kmod/hazards.c tests/kmod/util.c)
watch_lookup := $(O)/obj/tests/watch/lookup_api.o
watch_stand_in := $(O)/tests/double/cudart/libcudart.so.13

$(call objects,$(wildcard tests/watch/*.c)): private FLAGS += $(CUDA_FLAGS) $(KSELFTEST_FLAGS) \
	$(shell $(PKG_CONFIG) --cflags jansson)
# The reports' source lines are checked.
$(O)/obj/tests/watch/client.o: private FLAGS += -g

$(W)/linked $(W)/corner_cases: private LIBS += $(O)/tests/double/libcuda.so.1
$(W)/linked: $(watch_client) $(O)/obj/tests/watch/driver_api.o $(O)/tests/double/libcuda.so.1
	$(link)

$(W)/corner_cases: $(call objects,tests/watch/corner_cases.c tests/kmod/util.c) \
		   $(O)/tests/double/libcuda.so.1
	$(link)

$(W)/lookup: private LIBS += -ldl
$(W)/lookup: $(watch_client) $(watch_lookup)
	$(link)

$(W)/runtime: private LIBS += $(watch_stand_in) -Wl,-rpath,'$$ORIGIN/../double/cudart'
$(W)/runtime: $(watch_client) $(O)/obj/tests/watch/runtime_api.o $(watch_stand_in)
	$(link)

$(W)/cudart: private LIBS += $(addprefix -L$(dir $(realpath $(NVCC)))../,lib64 lib) \
	-lcudart_static -lstdc++ -ldl -lrt
$(W)/cudart: $(watch_client) $(O)/obj/tests/watch/runtime_api.o
	$(link)

$(W)/watch_test: private LIBS += $(shell $(PKG_CONFIG) --libs jansson)
$(W)/watch_test: $(call objects,tests/watch/watch_test.c tests/kmod/hazards.c tests/kmod/util.c) \
		| $(O)/bin/gmm $(O)/lib/libgmm_watch.so
	$(link)

tests watch-tests: $(addprefix $(W)/,watch_test linked lookup cudart corner_cases)
watch-runtime: $(W)/runtime
.PHONY: watch-tests watch-runtime
endif
