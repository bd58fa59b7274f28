# SPDX-License-Identifier: MIT
# What "gmm watch" preloads. It has its own copy of the module's client, since the program may use
# another version of libgmm.

ifneq ($(NVCC),)
WATCH := $(O)/lib/libgmm_watch.so
watch_objects := $(call objects,$(wildcard libgmm/shims/watch/*.c))
watch_borrowed := $(call objects,libgmm/track/track.c \
		  $(addprefix libgmm/core/,counters.c error.c escape.c span.c vec.c))

$(watch_objects): private FLAGS += $(INTERCEPT_FLAGS) -Ilibgmm -Ikmod/uapi
$(WATCH): private LIBS += $(INTERCEPT_LIBS) -Wl,--version-script=libgmm/shims/watch/exports.map
$(WATCH): $(watch_objects) $(watch_borrowed) $(intercept_objects) libgmm/shims/watch/exports.map
	$(link)

all: $(WATCH)
endif
