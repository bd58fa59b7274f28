# SPDX-License-Identifier: GPL-2.0
# Each NAME_test.c is the program $(O)/tests/kmod/NAME.

include scripts/lib/kselftest.mk

kmod_packages := libnl-genl-3.0 jansson
kmod_names := $(patsubst tests/kmod/%_test.c,%,$(wildcard tests/kmod/*_test.c))
kmod_tests := $(addprefix $(O)/tests/kmod/,$(kmod_names))
kmod_spec := $(O)/gen/spec.c

$(call objects,$(wildcard tests/kmod/*.c) $(kmod_spec)): private FLAGS += -Ikmod/uapi -Itests/kmod \
	$(KSELFTEST_FLAGS) $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(kmod_packages)))
# The harness's macros compare whatever they are given, and define functions without a prototype.
$(call objects,$(wildcard tests/kmod/*_test.c)): private FLAGS += -Wno-sign-compare \
	-Wno-missing-prototypes

$(kmod_tests): private LIBS += -Wl,--as-needed $(shell pkg-config --libs $(kmod_packages))
$(kmod_tests): $(O)/tests/kmod/%: $(call objects,tests/kmod/%_test.c \
		$(addprefix tests/kmod/,client.c observer.c util.c))
	$(link)

$(O)/tests/kmod/hazards: $(call objects,tests/kmod/hazards.c tests/kmod/trials.c)
$(O)/tests/kmod/stress: $(call objects,tests/kmod/stress.c)
$(O)/tests/kmod/netlink: $(call objects,$(kmod_spec))
$(O)/tests/kmod/random: $(call objects,$(addprefix tests/kmod/random_,device.c memory.c netlink.c))

kmod_clients := $(O)/tests/kmod/gmmstat $(O)/tests/kmod/versions
$(kmod_clients): private LIBS += -L$(O)/lib -lgmm -Wl,-rpath,'$$ORIGIN/../../lib:$$ORIGIN/../lib'
$(kmod_clients): $(call objects,tests/kmod/gmmstat.c) $(LIBGMM) | $(O)/bin/gmmstat

$(O)/tests/kmod/versions: | $(O)/tests/preload/newer_family.so
$(O)/tests/preload/newer_family.so: private LIBS += -shared \
	$(shell pkg-config --libs libnl-genl-3.0)
$(O)/tests/preload/newer_family.so: $(call objects,tests/kmod/newer_family.c)
	$(link)

# Without PyYAML this is empty, and the test that reads it skips.
$(kmod_spec): tests/kmod/spec.py kmod/gmm.yaml
	$(call step,GEN)
	$(Q)for python in python3 /usr/bin/python3; do \
		if $$python -c 'import yaml' 2>/dev/null; then exec $$python $^; fi; \
	done > $@

tests kmod-tests: $(kmod_tests)
.PHONY: kmod-tests
