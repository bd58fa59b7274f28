# SPDX-License-Identifier: MIT
# "make install" and "make install-dkms". Documentation/installing.rst lists the settings.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
MANDIR ?= $(DATADIR)/man
UDEVDIR ?= $(PREFIX)/lib/udev/rules.d
UNITDIR ?= $(PREFIX)/lib/systemd/user
# DKMS looks nowhere else, whatever the prefix.
DKMSDIR ?= /usr/src

# A word for the shell, whatever it holds.
quote = '$(subst ','\'',$(1))'
dest = $(call quote,$(DESTDIR)$(1))
# relative FROM,TO
relative = $(shell realpath -sm --relative-to=$(call quote,$(1)) $(call quote,$(2)))

ifneq ($(filter install% uninstall%,$(MAKECMDGOALS)),)
$(foreach name,BINDIR LIBDIR INCLUDEDIR DATADIR MANDIR UDEVDIR UNITDIR DKMSDIR, \
	$(if $(filter /%,$(firstword $($(name)))),, \
	     $(error $(name) would be "$($(name))"; give PREFIX and the folders as absolute paths)))
endif

# The loader looks under /usr by itself.
RPATH ?= $(if $(filter /usr /usr/,$(PREFIX)),,$$ORIGIN/$(call relative,$(BINDIR),$(LIBDIR)))

programs := gmm gmmstat
shims := libgmm_torch.so $(notdir $(RECORDER) $(WATCH))
man_pages := $(patsubst Documentation/man/%.rst,$(O)/man/man1/%.1, \
	     $(wildcard Documentation/man/*.rst))
have_docutils := $(shell command -v $(firstword $(RST2MAN)))
cmake_dir = $(LIBDIR)/cmake/libgmm
completion_dir = $(DATADIR)/bash-completion/completions
dkms_dir = $(DKMSDIR)/gmm-$(VERSION)

# Built beforehand, so that "sudo make install" leaves nothing of root's in $(O).
installable: $(programs:%=$(O)/bin/%) $(shims:%=$(O)/lib/%) $(if $(have_docutils),$(man_pages))
all: installable

# put FOLDER,FILES
put = $(Q)install -D -m 644 -t $(call dest,$(1)) $(2)
# put_as PATH,FILE
put_as = $(Q)install -D -m 644 $(2) $(call dest,$(1))

# pkg-config splits at a space and takes quotes and "#" for its own, unless each is escaped.
for_pc = $(shell printf %s $(call quote,$(1)) | sed 's/[^[:alnum:]/._+-]/\\&/g')
under_prefix = $(subst ^$(call for_pc,$(PREFIX))/,$${prefix}/,^$(call for_pc,$(1)))
pc_path = $(subst ^/,/,$(call under_prefix,$(1)))
replace = -e $(call quote,s|@$(1)@|$(subst |,\|,$(subst &,\&,$(subst \,\\,$(2))))|g)

# fill FOLDER,NAME: installs packaging/NAME.in, with each @WORD@ replaced.
define fill
$(call put_as,$(1)/$(2),packaging/$(2).in)
$(Q)sed -i $(call replace,VERSION,$(VERSION)) $(call replace,SONAME,$(SONAME)) \
	$(call replace,PREFIX,$(call for_pc,$(PREFIX))) \
	$(call replace,LIBDIR,$(call pc_path,$(LIBDIR))) \
	$(call replace,INCLUDEDIR,$(call pc_path,$(INCLUDEDIR))) \
	$(call replace,CMAKE_TO_INCLUDEDIR,$(call relative,$(cmake_dir),$(INCLUDEDIR))) \
	$(call dest,$(1)/$(2))
endef

# put_program NAME,LIBS: links it again, since the one in $(O) looks for the library beside it.
define put_program
$(Q)$(CC) $(CFLAGS) $(SANITIZERS) $(LDFLAGS) -pthread -o $(call dest,$(BINDIR)/$(1)) \
	$($(1)_objects) $(LIBGMM) $(2) $(if $(RPATH),-Xlinker -rpath=$(call quote,$(RPATH)))
$(Q)chmod 755 $(call dest,$(BINDIR)/$(1))
$(call put_as,$(completion_dir)/$(1),tools/$(1)/completion.bash)
endef

install: installable
	$(call put_as,$(LIBDIR)/libgmm.so.$(VERSION),$(O)/lib/$(SONAME))
	$(Q)ln -sf libgmm.so.$(VERSION) $(call dest,$(LIBDIR)/$(SONAME))
	$(Q)ln -sf $(SONAME) $(call dest,$(LIBDIR)/libgmm.so)
	$(call put,$(LIBDIR),$(shims:%=$(O)/lib/%))
	$(call put,$(INCLUDEDIR),libgmm/include/libgmm.h)
	$(call put,$(INCLUDEDIR)/libgmm,libgmm/include/libgmm/*.h libgmm/shims/torch_allocator/torch.h)
	$(call put,$(INCLUDEDIR)/linux,kmod/uapi/linux/*.h)
	$(call fill,$(LIBDIR)/pkgconfig,libgmm.pc)
	$(call fill,$(cmake_dir),libgmm-config.cmake)
	$(call fill,$(cmake_dir),libgmm-config-version.cmake)
	$(Q)umask 022 && mkdir -p $(call dest,$(BINDIR))
	$(call put_program,gmm,$(GMM_LIBS))
	$(call put_program,gmmstat,$(shell $(PKG_CONFIG) --libs $(gmmstat_packages)))
	$(call put,$(UDEVDIR),packaging/60-gmm.rules)
	$(call put,$(UNITDIR),packaging/gmm-cache@.service)
	$(if $(have_docutils),$(call put,$(MANDIR)/man1,$(man_pages)), \
	     @echo "  NOTE   without docutils' rst2man, the man pages are left out")
	@echo "  NOTE   installed gmm $(VERSION), $(if $(NVCC),with,without) the CUDA backend"

# drop FOLDER,FILES
drop = $(Q)rm -f $(foreach file,$(notdir $(2)),$(call dest,$(1)/$(file)))

uninstall:
	$(call drop,$(LIBDIR),libgmm.so.$(VERSION) $(SONAME) libgmm.so $(shims) libgmm_record.so \
		libgmm_watch.so)
	$(call drop,$(INCLUDEDIR),libgmm.h)
	$(call drop,$(INCLUDEDIR)/linux,$(wildcard kmod/uapi/linux/*.h))
	$(call drop,$(LIBDIR)/pkgconfig,libgmm.pc)
	$(call drop,$(BINDIR),$(programs))
	$(call drop,$(completion_dir),$(programs))
	$(call drop,$(UDEVDIR),60-gmm.rules)
	$(call drop,$(UNITDIR),gmm-cache@.service)
	$(call drop,$(MANDIR)/man1,$(man_pages))
	$(Q)rm -rf $(call dest,$(INCLUDEDIR)/libgmm) $(call dest,$(cmake_dir))

# Not the probes' headers, which a build in this tree leaves behind for its own kernel.
install-dkms:
	$(call put,$(dkms_dir),Kbuild)
	$(call put,$(dkms_dir)/kmod,$(wildcard kmod/*.[ch]))
	$(call put,$(dkms_dir)/kmod/probes,kmod/probes/*.c)
	$(call put,$(dkms_dir)/kmod/uapi/linux,kmod/uapi/linux/*.h)
	$(call fill,$(dkms_dir),dkms.conf)

uninstall-dkms:
	$(Q)rm -rf $(call dest,$(dkms_dir))

.PHONY: installable install uninstall install-dkms uninstall-dkms
