# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154 # tests/install/run sets the variables
# Debian's packages, with the toolkit if it is here, unpacked into a root of their own.

debs=$work/debs root=$work/root
nvcc=$(make -s --no-print-directory print-nvcc)

builds_packages() {
	local deb

	have_apt || skip "this is not Debian, nor derived from it"
	need build-essential=/usr/share/build-essential debhelper=dh dh-dkms=dh_dkms \
		lintian=lintian pkgconf=pkgconf python3-docutils=/usr/share/docutils ||
		skip "cannot install debhelper and lintian"
	clone "$debs/gmm"
	cd "$debs/gmm" || exit
	DEB_BUILD_OPTIONS="noopt parallel=$(nproc)" dpkg-buildpackage -us -uc
	same "" "$(git status --porcelain)"
	for deb in libgmm1 gmm-dev gmm-tools gmm-dkms; do
		dpkg -x "$debs/${deb}_$version"_*.deb "$root"
	done
}

# Sets $libdir.
with_packages() {
	[ -e "$root" ] || skip "the packages were not built"
	libdir=$root/usr/lib/$(cc -print-multiarch)
}

# field PACKAGE NAME...
field() {
	dpkg-deb -f "$debs/$1"_*.deb "${@:2}"
}

lintian_is_clean() {
	with_packages
	lintian --fail-on error,warning "$debs"/*.changes
}

relations_are_right() {
	with_packages
	same "" "$(field libgmm1 Pre-Depends Depends Recommends | grep -E 'dkms|cuda|nvidia')"
	field gmm-dkms Depends | grep -w dkms
	field gmm-dev Depends | grep -F "libgmm1 (= $version)"
	if [ -n "$nvcc" ]; then
		field libgmm1 Description | grep 'on a GPU'
		[ -e "$libdir/libgmm_record.so" ]
	else
		field libgmm1 Description | grep 'without the CUDA toolkit'
	fi
	same "" "$(find "$root" -name 'libcuda*')"
}

packaged_programs_run() {
	with_packages
	new_app "$root/usr/share/doc/gmm-dev/examples"
	PKG_CONFIG_SYSROOT_DIR=$root with_pkg_config "$libdir"
	same "" "$(run_path "$root/usr/bin/gmm")$(run_path "$root/usr/bin/gmmstat")"
	LD_LIBRARY_PATH=$libdir "$root/usr/bin/gmm" verify model.safetensors
	LD_LIBRARY_PATH=$libdir "$root/usr/bin/gmmstat" --json
}

cmake_follows_merged_usr() {
	with_packages
	mkdir "$work/merged"
	ln -s "$root/usr/lib" "$work/merged/lib"
	new_app
	with_cmake "$work/merged" "$libdir"
}

own_kernel_on_the_double() {
	local double=$top/build/tests/double

	with_packages
	[ -n "$nvcc" ] || skip "there is no nvcc"
	[ -e "$double/libcuda.so.1" ] || skip 'the CUDA double is not built; run "make double"'
	new_app
	"$nvcc" -x cu -fatbin -arch=sm_80 -Xfatbin -compress=false -fmad=false \
		-I"$root/usr/include" -o kernels.fatbin kernels.c
	cc -c -DNAME=kernels -DFILE='"kernels.fatbin"' "$top/scripts/lib/image.S"
	GMM_DEVICE=cuda LD_LIBRARY_PATH=$double PKG_CONFIG_SYSROOT_DIR=$root \
		with_pkg_config "$libdir" -DHAVE_IMAGE image.o
}

unpack_dkms() {
	with_apt unpack dkms && mv root out
}

# dkms_builds KERNEL
dkms_builds() {
	local tree=$work/dkms-$1 kernel release

	with_packages
	need kmod=modinfo patch=patch || skip "cannot install kmod"
	cached "$GMM_CACHE/dkms" unpack_dkms
	kernel=$(scripts/kernels fetch "$1") || skip "cannot fetch that kernel"
	release=$(cut -d'"' -f2 "$kernel/build/include/generated/utsrelease.h")
	mkdir "$tree"
	PATH=$PATH:/usr/sbin:/sbin
	# Unsigned, or DKMS would make a key for this machine. BTF would need pahole.
	sign_file=/nonexistent MAKEFLAGS=CONFIG_DEBUG_INFO_BTF_MODULES= \
		"$GMM_CACHE/dkms/usr/sbin/dkms" build "gmm/$version" -k "guest-$1" \
		--kernelsourcedir "$kernel/build" --dkmstree "$tree" --installtree "$tree" \
		--sourcetree "$root/usr/src" ||
		die "$(cat "$tree/gmm/$version/build/make.log")"
	modinfo -F vermagic "$tree/gmm/$version"/*/*/module/gmm.ko* | grep -F "$release "
}

check "Debian's packages build" builds_packages
check "lintian has no error or warning" lintian_is_clean
check "the library needs neither the module nor CUDA, and names its backends" relations_are_right
check "the packaged example and programs run, and have no run path" packaged_programs_run
check "CMake finds the headers through the link /lib" cmake_follows_merged_usr
check "a user's GMM_KERNEL() builds with nvcc and runs on the double" own_kernel_on_the_double
if kernels=$(scripts/kernels list); then
	for kernel in $kernels; do
		check "DKMS builds the module for Linux $kernel" dkms_builds "$kernel"
	done
else
	check "DKMS builds the module" skip "there is no kernel to build it for"
fi
