# SPDX-License-Identifier: GPL-2.0
# "make kselftest" lays the tests out in $(O)/kselftest, a folder that can be moved, to be run by
# its run_kselftest.sh. Those that need the CUDA double are left out: it is never installed.

include $(wildcard tests/*/build.mk tests/double/*/build.mk)

K := $(O)/kselftest
installed_lib_tests := $(filter-out %/regcache_test %/cuda_test %/failure_test %/interop_test \
				    %/registration_test %/torch_shim_test %/reclaim_test \
				    %/pinning_test %/peer_test %/shared_device_test,$(lib_tests))

# install_tests COLLECTION,PROGRAMS
define install_tests
$(Q)install -D -t $(K)/$(1) $(2)
$(Q)echo timeout=600 > $(K)/$(1)/settings
$(Q)printf '$(1):%s\n' $(notdir $(2)) >> $(K)/kselftest-list.txt
endef

kselftest: $(kmod_tests) $(installed_lib_tests) $(O)/bin/gmmstat
	$(Q)rm -rf $(K)
	$(Q)install -D -t $(K)/lib $(O)/lib/$(SONAME)
	$(Q)install -D -t $(K)/bin $(O)/bin/gmmstat
	$(Q)cp -R $(addprefix $(strip $(kernel_source))/tools/testing/selftests/, \
		run_kselftest.sh kselftest) $(K)
	$(call install_tests,gmm,$(kmod_tests))
	$(call install_tests,libgmm,$(installed_lib_tests))

.PHONY: kselftest
