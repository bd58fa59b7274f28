# SPDX-License-Identifier: MIT

version = $(shell sed -n 's/^.define GMM_VERSION_$(1) //p' libgmm/include/libgmm/version.h)
VERSION := $(call version,MAJOR).$(call version,MINOR).$(call version,PATCH)
# The soname never changes, since no release breaks a program.
SONAME := libgmm.so.1

cuda := libgmm/device/cuda
lib_sources := $(filter-out $(cuda)/% libgmm/examples/% libgmm/python/% libgmm/shims/%, \
	       $(wildcard libgmm/*/*.c libgmm/*/*/*.c))
ifneq ($(NVCC),)
lib_sources += $(filter-out $(cuda)/absent.c $(cuda)/kernels.c,$(wildcard $(cuda)/*.c))
lib_images := $(O)/obj/$(cuda)/kernels.image.o
else
lib_sources += $(cuda)/probe.c $(cuda)/absent.c
endif
lib_objects := $(call objects,$(lib_sources))

JANSSON_FLAGS := $(shell $(PKG_CONFIG) --cflags jansson 2>/dev/null)
JANSSON_LIBS := $(or $(shell $(PKG_CONFIG) --libs jansson 2>/dev/null),-ljansson)
URING_FLAGS := $(shell $(PKG_CONFIG) --cflags liburing 2>/dev/null)
URING_LIBS := $(or $(shell $(PKG_CONFIG) --libs liburing 2>/dev/null),-luring)
MINIZIP_FLAGS := $(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --cflags minizip 2>/dev/null))
MINIZIP_LIBS := $(or $(shell $(PKG_CONFIG) --libs minizip 2>/dev/null),-lminizip)
# libcurl is opened at run time, so only its headers are needed.
CURL_FLAGS := $(shell $(PKG_CONFIG) --cflags libcurl 2>/dev/null)
LIB_FLAGS := -Ilibgmm -Ikmod/uapi $(CUDA_FLAGS) $(JANSSON_FLAGS) $(URING_FLAGS) $(MINIZIP_FLAGS) \
	     $(CURL_FLAGS)
LIB_LIBS := $(JANSSON_LIBS) $(URING_LIBS) $(MINIZIP_LIBS) -lz -ldl

$(lib_objects): private FLAGS += $(LIB_FLAGS) -fno-semantic-interposition

ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine 2>/dev/null)),)
$(O)/obj/libgmm/core/checksum_avx2.o: private FLAGS += -mavx2
endif

$(O)/lib/$(SONAME): private LIBS += -shared -Wl,-soname,$(SONAME) -Wl,-Bsymbolic-functions \
				    -Wl,--version-script=libgmm/libgmm.map $(LIB_LIBS)
$(O)/lib/$(SONAME): $(lib_objects) $(lib_images) libgmm/libgmm.map
	$(link)
	$(if $(NVCC),,@echo "  NOTE   without nvcc, the CUDA backend is left out")

$(LIBGMM): $(O)/lib/$(SONAME)
	$(Q)ln -sf $(SONAME) $@

all: $(LIBGMM)
lib-objects: $(lib_objects)
.PHONY: lib-objects
