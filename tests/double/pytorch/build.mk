# SPDX-License-Identifier: GPL-2.0
# The environment of scripts/on-double. TORCH_ENV is the virtual environment that has PyTorch; this
# one adds the double to it, and leaves it as it is.

ifneq ($(and $(NVCC),$(TORCH_ENV)),)
on_double := $(O)/tests/double/pytorch/$(notdir $(TORCH_ENV))
torch_packages := $(wildcard $(TORCH_ENV)/lib/python3*/site-packages)
operator_objects := $(on_double)/call.o $(on_double)/operators.o

$(on_double)/%.o: tests/double/pytorch/%.cpp $(wildcard tests/double/pytorch/*.h) $(TORCH_ENV)/installed.txt
	$(call step,CXX)
	$(Q)$(CXX) -std=gnu++20 $(WARNINGS) -fPIC $(CUDA_FLAGS) \
		-isystem $(torch_packages)/torch/include -c -o $@ $<

$(on_double)/operators.so: $(operator_objects) $(O)/obj/tests/double/pytorch/torch_kernels.image.o $(CUDART)
	$(call step,LD)
	$(Q)$(CXX) -shared -o $@ $^ -L$(torch_packages)/torch/lib -ltorch_cpu -ltorch_cuda -lc10 \
		-lc10_cuda

$(on_double)/pyvenv.cfg: $(TORCH_ENV)/installed.txt tests/double/pytorch/build.mk
	$(call step,VENV)
	$(Q)$(TORCH_ENV)/bin/python -m venv --without-pip $(@D)
	$(Q)printf '%s\n' $(torch_packages) $(CURDIR)/libgmm/python $(CURDIR)/tests/double/pytorch \
		'import on_double' > $(torch_packages:$(TORCH_ENV)%=$(@D)%)/on_double.pth

on-double: all $(on_double)/operators.so $(on_double)/pyvenv.cfg
.PHONY: on-double
endif
