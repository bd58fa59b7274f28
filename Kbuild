# SPDX-License-Identifier: GPL-2.0
# make -C KDIR M=$PWD

obj-m := gmm.o
gmm-y := $(addprefix kmod/,context.o events.o main.o netlink.o observer.o pin.o range.o table.o)

ccflags-y := -I$(src)/kmod -I$(src)/kmod/uapi -I$(obj)/kmod $(if $(WERROR),-Werror)

# Distributions backport, so a version number says little about an interface. If probes/NAME.c
# compiles, probes/NAME.h defines GMM_HAVE_NAME; compat.h includes them all.
probes := $(addprefix kmod/probes/,exec_state.h gup_remote_vmas.h page_kmemcg.h vm_flags_mod.h)
probe_flags = $(filter-out -Wp$(comma)-MMD%,$(c_flags)) -fsyntax-only
targets += $(probes)

quiet_cmd_probe = PROBE   $@
      cmd_probe = { echo '/* $(KERNELRELEASE) */'; \
		    if $(CC) $(probe_flags) $< 2>/dev/null; \
		    then echo '$(pound)define GMM_HAVE_'$$(echo $* | tr a-z A-Z); fi; } > $@

$(obj)/kmod/probes/%.h: $(src)/kmod/probes/%.c FORCE
	$(call if_changed,probe)

$(addprefix $(obj)/,$(gmm-y)): $(addprefix $(obj)/,$(probes))
