# SPDX-License-Identifier: MIT
# shellcheck shell=bash

# build_module KERNEL DIR [MAKE_ARGUMENT...]: builds DIR/gmm.ko for a kernel from scripts/kernels.
# Kbuild writes beside the sources, so DIR is given links to them.
build_module() {
	local kernel=$1 dir=$2
	shift 2

	if [[ $PWD$kernel = *[[:space:]:]* ]]; then
		say "Kbuild takes no path with a space or a colon: move this tree or GMM_CACHE"
		return 1
	fi
	mkdir -p "$dir"
	(
		flock 9
		find "$dir" -xtype l -delete
		find Kbuild kmod -type f \( -name Kbuild -o -name '*.[ch]' \) \
			! -path 'kmod/probes/*.h' ! -name '*.mod.c' | while read -r file; do
			mkdir -p "$dir/$(dirname "$file")"
			ln -sf "$PWD/$file" "$dir/$file"
		done
		env -u MAKEFLAGS -u O -u CFLAGS -u CPPFLAGS -u LDFLAGS \
			make -s -j"$(nproc)" -C "$kernel/build" M="$(realpath "$dir")" \
			CONFIG_DEBUG_INFO_BTF_MODULES= "$@" >&2
	) 9>"$dir/.lock"
}
