# SPDX-License-Identifier: MIT
# The flags and pattern rules that every build.mk shares.

.DELETE_ON_ERROR:
.SECONDARY:

Q := $(if $(V),,@)
# The first line of a recipe: names the step and makes the target's directory.
step = @mkdir -p $(@D) $(if $(V),,&& printf '  %-6s %s\n' $(1) $@)
objects = $(patsubst %,$(O)/obj/%.o,$(basename $(1)))

WARNINGS := -Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Wshadow \
	    -Wformat=2 -Wvla $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
	      -fno-omit-frame-pointer)

# A build.mk adds to these for its own targets: "$(objs): private FLAGS += ...".
FLAGS = -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -Ilibgmm/include -pthread -fPIC
LIBS =

# For a program one directory below $(O) that links the library.
LIBGMM := $(O)/lib/libgmm.so
LINK_LIBGMM = -L$(O)/lib -lgmm -Wl,-rpath,'$$ORIGIN/../lib'

define link
$(call step,LD)
$(Q)$(CC) $(CFLAGS) $(SANITIZERS) $(LDFLAGS) -pthread -o $@ $(filter %.o,$^) $(LIBS)
endef

# Everything is built again when the settings change.
SETTINGS := $(O)/settings
settings := $(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $(WARNINGS) $(SANITIZERS) $(NVCC)
ifneq ($(strip $(settings)),$(strip $(file < $(SETTINGS))))
.PHONY: $(SETTINGS)
endif
$(SETTINGS):
	@mkdir -p $(@D) && echo '$(settings)' > $@

$(O)/obj/%.o: %.c $(SETTINGS)
	$(call step,CC)
	$(Q)$(CC) -std=gnu11 $(WARNINGS) -Wmissing-prototypes $(FLAGS) $(CPPFLAGS) $(CFLAGS) \
		$(SANITIZERS) -MMD -MP -c -o $@ $<

ifneq ($(NVCC),)
# Distributions keep cuda.h in /usr/include, which must not be named again.
CUDA_INCLUDE := $(filter-out /usr/include,$(abspath $(dir $(realpath $(NVCC)))../include))
CUDA_FLAGS := $(addprefix -isystem ,$(CUDA_INCLUDE))
# Code for these GPUs, and PTX that the driver compiles for any other from Turing on.
CUDA_ARCHS ?= 80 90
CUDA_CODE := -gencode arch=compute_75,code=compute_75 \
	     $(foreach a,$(CUDA_ARCHS),-gencode arch=compute_$(a),code=sm_$(a))
# The casts use newer instructions where there are any. So a later GPU gets the PTX of the last.
$(O)/obj/libgmm/device/cuda/kernels.fatbin: private CUDA_CODE += \
	$(foreach a,$(lastword $(CUDA_ARCHS)),-gencode arch=compute_$(a),code=compute_$(a))

# A file of GMM_KERNEL()s becomes a GPU image. Without FMA, results match the host's bit for bit.
NVCC_FLAGS := -x cu -fmad=false $(if $(WERROR),-Werror all-warnings) -Ilibgmm/include -Ilibgmm
$(O)/obj/%.fatbin: %.c $(SETTINGS)
	$(call step,NVCC)
	$(Q)$(NVCC) $(NVCC_FLAGS) -fatbin $(CUDA_CODE) -Xfatbin -compress=false \
		-MMD -MP -MF $@.d -o $@ $<

# NAME.image.o holds that image, between the symbols NAME_image and NAME_image_end.
$(O)/obj/%.image.o: $(O)/obj/%.fatbin scripts/lib/image.S
	$(call step,AS)
	$(Q)$(CC) -DNAME=$(notdir $*) -DFILE='"$<"' -c -o $@ scripts/lib/image.S
endif
