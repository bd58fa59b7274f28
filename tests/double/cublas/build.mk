# SPDX-License-Identifier: GPL-2.0
# libgmm/examples/cublas with an engine that the double can run, for tests/examples/test_cublas.py.

ifneq ($(NVCC),)
cublas_test := $(O)/tests/double/cublas/cublas
cublas_double := $(O)/tests/double/libcuda.so.1

$(O)/obj/tests/double/cublas/engine.o: private FLAGS += $(CUDA_FLAGS) -Ilibgmm

$(cublas_test): private LIBS += -L$(O)/lib -lgmm $(cublas_double) -lstdc++ \
	-Wl,--disable-new-dtags,-rpath,'$$ORIGIN/../../../lib:$$ORIGIN/..'
$(cublas_test): $(cublas_objects) $(O)/obj/tests/double/cublas/engine.o \
		$(O)/obj/tests/double/cublas/kernels.image.o $(LIBGMM) $(cublas_double)
	$(link)

tests cublas-tests: $(cublas_test) $(O)/lib/libgmm_record.so
.PHONY: cublas-tests
endif
