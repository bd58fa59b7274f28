# SPDX-License-Identifier: MIT
# Each man/NAME.rst is the page $(O)/man/man1/NAME.1, so that "man -M $(O)/man NAME" finds it.

RST2MAN ?= $(or $(shell command -v rst2man || command -v rst2man.py),rst2man)

man: $(patsubst Documentation/man/%.rst,$(O)/man/man1/%.1,$(wildcard Documentation/man/*.rst))

$(O)/man/man1/%.1: Documentation/man/%.rst
	$(call step,MAN)
	$(Q)$(RST2MAN) $(if $(WERROR),--halt=warning) $< $@

.PHONY: man
