# SPDX-License-Identifier: MIT
#
#   make                     the library, tools and examples, into build/
#   make tests               the test programs too; scripts/test runs them
#   make man                 the man pages, into build/man/; needs docutils
#   make install             into PREFIX; see Documentation/installing.rst
#   make -C KDIR M=$PWD      the module (see Kbuild)
#
#   O=DIR                    build somewhere else
#   SANITIZE=address,...     build with these sanitizers
#   WERROR=1                 make warnings errors
#   NVCC=                    leave the CUDA backend out
#   V=1                      show the commands

O ?= build
CFLAGS ?= -O2 -g
NVCC ?= $(shell command -v nvcc || command -v /usr/local/cuda/bin/nvcc)
PKG_CONFIG ?= pkg-config

all:
tests: all

include scripts/lib/rules.mk
include libgmm/build.mk
include libgmm/python/build.mk
include $(sort $(wildcard libgmm/shims/*/build.mk))
include $(wildcard libgmm/examples/*/build.mk tools/*/build.mk)
include tests/build.mk
include Documentation/build.mk
include packaging/install.mk

clean:
	rm -rf $(O)

print-nvcc:
	@echo $(NVCC)

print-version:
	@echo $(VERSION)

.PHONY: all tests clean print-nvcc print-version
-include $(shell find $(O)/obj -name '*.d' 2>/dev/null)
