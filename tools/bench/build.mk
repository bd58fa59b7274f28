# SPDX-License-Identifier: MIT
# Not part of "all": most of these link their peers. scripts/bench builds them.

$(O)/bench/libempty.so: private LIBS += -shared
$(O)/bench/libempty.so: $(O)/obj/tools/bench/empty.o
	$(link)

$(O)/obj/tools/bench/fake_module.o: private FLAGS += -Ikmod/uapi
$(O)/bench/track: private LIBS += $(LINK_LIBGMM) -L$(O)/bench -lempty -Wl,-rpath,'$$ORIGIN' \
				  -lucs -lucm
$(O)/bench/track: $(call objects,tools/bench/track.c tools/bench/fake_module.c) \
		  $(O)/bench/libempty.so $(LIBGMM)
	$(link)

$(O)/bench/null/libcuda.so.1: private LIBS += -shared -Wl,-soname,libcuda.so.1
$(O)/bench/null/libcuda.so.1: $(O)/obj/tools/bench/null_driver.o
	$(link)

$(O)/obj/tools/bench/watch.o: private FLAGS += $(CUDA_FLAGS)
$(O)/bench/watch: private LIBS += $(LINK_LIBGMM) $(O)/bench/null/libcuda.so.1 -ldl -rdynamic \
				  -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/null'
$(O)/bench/watch: $(call objects,tools/bench/watch.c tools/bench/fake_module.c) \
		  $(O)/bench/null/libcuda.so.1 $(LIBGMM) | $(O)/bin/gmm $(O)/lib/libgmm_watch.so
	$(link)

$(O)/bench/pool: private LIBS += $(LINK_LIBGMM) -ljemalloc -lm
$(O)/bench/pool: $(call objects,tools/bench/pool.c) $(LIBGMM)
	$(link)

$(O)/bench/cast: private LIBS += $(LINK_LIBGMM)
$(O)/bench/cast: $(call objects,tools/bench/cast.c) $(LIBGMM)
	$(link)

$(O)/obj/tools/bench/io.o: private FLAGS += -iquote tests/double
# The bare loops hash with the library's own build of XXH3, so that only the rest differs.
$(O)/obj/tools/bench/io_bare.o: private FLAGS += -Ilibgmm
$(O)/bench/io: $(filter $(O)/obj/libgmm/core/checksum%,$(lib_objects))
$(O)/bench/io: private LIBS += $(LINK_LIBGMM) -ldl
$(O)/bench/io: $(call objects,tools/bench/io.c tools/bench/io_bare.c) $(LIBGMM)
	$(link)

# These have no peer to link, so the tests run them too.
graph_benches := $(O)/bench/graph_launch $(O)/bench/graph_load $(if $(NVCC),$(O)/bench/graph_gpu)
$(O)/obj/tools/bench/graph_gpu.o: private FLAGS += $(CUDA_FLAGS)
$(O)/bench/graph_gpu: $(O)/obj/tools/bench/graph_kernels.image.o
$(graph_benches): private LIBS += $(LINK_LIBGMM) -ldl
$(graph_benches): $(O)/bench/%: $(O)/obj/tools/bench/%.o $(LIBGMM) \
		  $(call objects,tools/bench/graph_fixture.c tools/bench/graph_kernels.c)
	$(link)

tests: $(graph_benches) $(O)/bench/io
