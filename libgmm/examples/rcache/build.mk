# SPDX-License-Identifier: MIT
# The registration cache's examples. The one for RDMA is built where libibverbs is installed.

rcache_examples := $(O)/examples/rcache_io_uring \
	$(shell $(PKG_CONFIG) --exists libibverbs && echo $(O)/examples/rcache_verbs)

$(O)/obj/libgmm/examples/rcache/io_uring.o: private FLAGS += $(URING_FLAGS)
$(O)/examples/rcache_io_uring: private LIBS += $(LINK_LIBGMM) $(URING_LIBS)
$(O)/examples/rcache_verbs: private LIBS += $(LINK_LIBGMM) -libverbs
$(O)/examples/rcache_io_uring $(O)/examples/rcache_verbs: $(O)/examples/rcache_%: \
		$(O)/obj/libgmm/examples/rcache/%.o $(O)/obj/libgmm/examples/rcache/main.o $(LIBGMM)
	$(link)

all: $(rcache_examples)
