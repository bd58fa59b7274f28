# SPDX-License-Identifier: MIT
# "make cublas-example" and "make tests" build it. Plain "make" does not: it needs cuBLAS and C++.

ifneq ($(NVCC),)
cublas_objects := $(call objects,$(wildcard libgmm/examples/cublas/*.cpp))
cuda_home := $(abspath $(dir $(realpath $(NVCC)))..)
cublas_library := $(firstword $(wildcard $(patsubst %,$(cuda_home)/%/libcublas.so, \
		  lib64 lib lib/*-linux-gnu)))

$(O)/obj/%.o: %.cpp $(SETTINGS)
	$(call step,CXX)
	$(Q)$(CXX) -std=gnu++17 $(WARNINGS) $(FLAGS) $(CPPFLAGS) $(CFLAGS) $(SANITIZERS) \
		-MMD -MP -c -o $@ $<

$(O)/obj/libgmm/examples/cublas/engine.o: libgmm/examples/cublas/engine.cu $(SETTINGS)
	$(call step,NVCC)
	$(Q)$(NVCC) -std=c++17 -O2 $(CUDA_CODE) $(if $(WERROR),-Werror all-warnings) \
		$(addprefix -Xcompiler ,$(WARNINGS) -fPIC) -MMD -MP -c -o $@ $<

$(O)/examples/cublas: private LIBS += $(LINK_LIBGMM) -L$(dir $(cublas_library)) \
	-Wl,-rpath,$(dir $(cublas_library)) -lcublas -lcudart_static -lstdc++ -ldl -lrt
$(O)/examples/cublas: $(cublas_objects) $(O)/obj/libgmm/examples/cublas/engine.o $(LIBGMM)
	$(link)
endif

cublas-example: $(if $(cublas_library),$(O)/examples/cublas $(O)/lib/libgmm_record.so)
	$(if $(cublas_library),,@echo "  NOTE   without nvcc and cuBLAS, examples/cublas is left out")

tests: cublas-example
.PHONY: cublas-example
