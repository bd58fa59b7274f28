# SPDX-License-Identifier: GPL-2.0
# The library once more, with its own zlib, and the allocations of both sent to wrap.c.

alloc_lib := $(O)/obj/tests/alloc_failure/libgmm.o
alloc_wrapped := ${shell sed -n 's/^WRAP([^,]*, \([a-z0-9_]*\),.*/\1/p' tests/alloc_failure/wrap.c}
alloc_objects := $(call objects,$(filter-out %/imports.c,$(wildcard tests/alloc_failure/*.c)))

$(alloc_lib): $(lib_objects) $(lib_images) tests/alloc_failure/wrap.c
	$(call step,LD)
	$(Q)$(CC) -r -nostdlib -o $@ $(filter %.o,$^) $(alloc_wrapped:%=-Wl,--wrap=%) -l:libz.a
	$(Q)objcopy --wildcard --keep-global-symbol='gmm_*' --keep-global-symbol=id_chunks $@

$(O)/obj/tests/alloc_failure/wrap.o: private FLAGS += $(JANSSON_FLAGS)
$(O)/obj/tests/alloc_failure/torch_files.o: private FLAGS += $(MINIZIP_FLAGS)

ifneq ($(NVCC),)
alloc_objects += $(call objects,tests/alloc_failure/imports.c tests/graph_import/client.c) \
		 $(O)/obj/tests/graph_import/import_kernels.image.o
$(O)/obj/tests/alloc_failure/imports.o: private FLAGS += $(CUDA_FLAGS)
endif

# Every symbol is bound before the first fork, and not again in each child.
$(O)/tests/alloc_failure/turns: private LIBS += $(DOUBLE) $(LIB_LIBS) -Wl,-z,now \
	-Wl,--disable-new-dtags,-rpath,'$$ORIGIN/../double:$$ORIGIN/../../lib'
.SECONDEXPANSION:
$(O)/tests/alloc_failure/turns: $(alloc_objects) $(alloc_lib) $$(lib_test_support) $$(DOUBLE) | $(RECORDER)
	$(link)

tests: $(O)/tests/alloc_failure/turns
