# SPDX-License-Identifier: MIT
# Each man/NAME.rst is the page $(O)/man/man1/NAME.1, so that "man -M $(O)/man NAME" finds it.

RST2MAN ?= $(or $(shell command -v rst2man || command -v rst2man.py),rst2man)

man: $(patsubst Documentation/man/%.rst,$(O)/man/man1/%.1,$(wildcard Documentation/man/*.rst))

$(O)/man/man1/%.1: Documentation/man/%.rst
	$(call step,MAN)
	$(Q)$(RST2MAN) $(if $(WERROR),--halt=warning) $< $@

# The manual goes to $(O)/html/. kernel-doc is the kernel's own script: that of the headers which
# are installed for building modules, or else that of the distribution's source, which is fetched.
SPHINX ?= sphinx-build
KERNEL_DOC ?= $(or $(firstword $(wildcard /usr/lib/linux-kbuild-*/scripts/kernel-doc)),$\
		   $(addsuffix /scripts/kernel-doc,$(shell scripts/kernels source)),$\
		   $(error set KERNEL_DOC to scripts/kernel-doc of a kernel's source))

# From scratch each time, since a page that is not read again does not warn again.
html:
	$(Q)KERNEL_DOC='$(KERNEL_DOC)' $(SPHINX) -qEW --keep-going -d $(O)/doctrees Documentation \
		$(O)/html

.PHONY: man html
