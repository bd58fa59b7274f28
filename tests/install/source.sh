# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154 # tests/install/run sets the variables
# "make install" from a clone, without the toolkit. Unoptimised, since that compiles fastest.

prefix="$work/R&D's gmm #1"

in_clone() {
	make -s -j"$(nproc)" -C "$work/clone" CFLAGS=-O0 NVCC= "$@"
}

files_in() {
	(cd "$1" && find . ! -type d | cut -c3- | sort)
}

installs() {
	clone "$work/clone"
	(umask 077 && in_clone install PREFIX="$prefix") | tee "$work/output"
	grep -q 'installed gmm .*, without the CUDA backend' "$work/output"
	same "" "$(find "$prefix" ! -perm -o=r -o -type d ! -perm -o=x)"
	same "" "$(git -C "$work/clone" status --porcelain)"
}

has_these_files() {
	same "$(sort <<-END
		bin/gmm
		bin/gmmstat
		$(files_in libgmm/include | sed 's|^|include/|')
		include/libgmm/torch.h
		include/linux/gmm.h
		include/linux/gmm_netlink.h
		lib/cmake/libgmm/libgmm-config-version.cmake
		lib/cmake/libgmm/libgmm-config.cmake
		lib/libgmm.so
		lib/libgmm.so.1
		lib/libgmm.so.$version
		lib/libgmm_torch.so
		lib/pkgconfig/libgmm.pc
		lib/systemd/user/gmm-cache@.service
		lib/udev/rules.d/60-gmm.rules
		share/bash-completion/completions/gmm
		share/bash-completion/completions/gmmstat
		share/man/man1/gmm.1
		share/man/man1/gmmstat.1
	END
	)" "$(files_in "$prefix")"
	[ ! -e "$prefix/include/gmm" ]
}

headers_stand_alone() {
	cd "$prefix/include" || exit
	files_in . | sed 's/.*/#include <&>/' | cc -fsyntax-only -Wall -Werror -I. -xc -
}

app_with_pkg_config() {
	new_app
	with_pkg_config "$prefix/lib"
	"$prefix/bin/gmm" verify model.safetensors
	"$prefix/bin/gmmstat" --json
}

app_with_cmake() {
	local wanted

	new_app
	with_cmake "$prefix" "$prefix/lib"
	for wanted in "$version;EXACT" 0.9 "1.0...$version"; do
		cmake -B . -DWANTED="$wanted"
	done
	for wanted in 99 "0.9;EXACT" 0.1...0.9 "0.1...<$version"; do
		refused "version: $version" \
			cmake -B . -DCMAKE_PREFIX_PATH="$prefix" -DWANTED="$wanted"
	done
}

# A staged install, as a packager makes it. The result is then moved, and must still work.
stages() {
	local libdir

	libdir=lib/$(cc -print-multiarch)
	in_clone install DESTDIR="$work/stage" PREFIX=/opt/gmm LIBDIR="/opt/gmm/$libdir"
	same "" "$(files_in "$work/stage" | grep -v ^opt/gmm/)"
	same "" "$(grep -rlF "$work" "$work/stage")"
	mv "$work/stage/opt/gmm" "$work/moved"
	new_app
	with_cmake "$work/moved" "$work/moved/$libdir"
	"$work/moved/bin/gmm" verify model.safetensors
}

refuses_a_relative_prefix() {
	refused "as absolute paths" in_clone install PREFIX=usr
	refused "as absolute paths" in_clone uninstall LIBDIR=lib64 DESTDIR="$work/stage"
}

uninstalls() {
	local settings=(PREFIX="$prefix" DKMSDIR="$prefix/src")

	in_clone install-dkms "${settings[@]}"
	touch "$prefix"/{bin,lib,include/linux}/theirs
	in_clone uninstall uninstall-dkms "${settings[@]}"
	same "$(printf '%s/theirs\n' bin include/linux lib)" "$(files_in "$prefix")"
}

check "a clone of a git URL installs, for all to read, and says what it left out" installs
check "it installs these files and no others" has_these_files
check "the installed headers need nothing from the tree" headers_stand_alone
check "a program builds with pkg-config and runs the demo" app_with_pkg_config
check "a program builds with CMake, which checks the version" app_with_cmake
check "DESTDIR and LIBDIR give an installation that can be moved" stages
check "a relative PREFIX is refused" refuses_a_relative_prefix
check "uninstall removes what install made, and no more" uninstalls
