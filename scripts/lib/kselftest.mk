# SPDX-License-Identifier: MIT
# KSELFTEST_FLAGS finds kselftest's headers in the distribution's kernel source. They are fetched
# when a recipe first expands it, so a make that builds no test fetches nothing.
# KERNEL_SOURCE=DIR names a kernel tree to use instead.

ifeq ($(origin KSELFTEST_FLAGS),undefined)
kernel_source = $(or $(KERNEL_SOURCE),$(shell scripts/kernels source), \
		     $(error tests need kselftest's headers; set KERNEL_SOURCE to a kernel tree))
KSELFTEST_FLAGS = $(eval KSELFTEST_FLAGS := \
		  -isystem $(strip $(kernel_source))/tools/testing/selftests)$(KSELFTEST_FLAGS)
endif
