# SPDX-License-Identifier: MIT

$(O)/lib/libgmm_torch.so: private LIBS += -shared -Wl,-soname,libgmm_torch.so -L$(O)/lib -lgmm \
					  -Wl,-rpath,'$$ORIGIN'
$(O)/lib/libgmm_torch.so: $(call objects,libgmm/shims/torch_allocator/torch.c) $(LIBGMM)
	$(link)

all: $(O)/lib/libgmm_torch.so

# Its test holds the shim's object, and so runs wherever the library's other tests do.
$(O)/tests/lib/torch_shim_test: $(call objects,libgmm/shims/torch_allocator/torch.c)
