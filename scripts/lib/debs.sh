# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Unpacks the distribution's packages into the cache, without installing them.

# lacking REASON: exits with 4, kselftest's status for a skip, since the machine lacks something.
lacking() {
	say "$@"
	exit 4
}

# cached PATH COMMAND...: unless PATH exists, runs COMMAND in a temporary directory, where it must
# create "out". That is renamed to PATH, so PATH is either complete or absent.
cached() {
	local path=$1 lock
	shift

	[ ! -e "$path" ] || return 0
	mkdir -p "${path%/*}" || lacking "cannot write to ${path%/*}; set GMM_CACHE"
	exec {lock}>"$path.lock"
	flock "$lock"
	if [ ! -e "$path" ]; then
		rm -rf "$path.part"
		mkdir "$path.part"
		(
			cd "$path.part" || exit
			"$@" >&2
		)
		mv "$path.part/out" "$path"
		rm -rf "$path.part"
	fi
	exec {lock}>&-
}

# depends PACKAGE PATTERN: the direct dependencies whose whole names match.
depends() {
	LC_ALL=C apt-cache depends "$1" 2>/dev/null | sed -n 's/^ *Depends: //p' |
		grep -Ex "$2" || true
}

# with_apt COMMAND...: tries again after updating the package lists, which may be absent or may
# name versions that the archive has dropped.
with_apt() {
	have_apt || lacking "kernels are fetched with apt, and there is none here"
	"$@" || { apt_update && "$@"; }
}

# unpack PACKAGE...: into ./root
unpack() {
	local deb

	say "downloading $*"
	apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@" || return
	for deb in ./*.deb; do
		dpkg -x "$deb" root && rm "$deb" || return
	done
}
