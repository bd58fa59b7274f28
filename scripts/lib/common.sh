# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Sourced by every script: changes to the top of the tree and installs what a script needs.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit 1

# Downloads, and what is built from them, outlive "make clean".
GMM_CACHE=${GMM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gmm}

say() {
	printf '%s: %s\n' "${0##*/}" "$*" >&2
}

# Reports an installation on GMM_NOTICE_FD, which a caller that logs all other output points at the
# terminal. An intermediate program may have closed it.
notice() {
	local fd=${GMM_NOTICE_FD:-2}

	[ -e "/dev/fd/$fd" ] || fd=2
	say "$@" 2>&"$fd"
}

die() {
	say "$@"
	exit 1
}

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	else
		sudo "$@"
	fi
}

# locked DIR COMMAND...: runs COMMAND under a lock on DIR, since scripts install concurrently.
locked() {
	{ flock 9 && "${@:2}" 9<&-; } 9<"$1"
}

have_apt() {
	command -v apt-get >/dev/null
}

# Says what is about to happen as root, and fails if it cannot.
announce() {
	if [ "$(id -u)" = 0 ]; then
		notice "$*"
	elif command -v sudo >/dev/null; then
		notice "$*, through sudo"
	else
		say "there is no sudo here, and root is needed for: $*"
		return 1
	fi
}

apt_update() {
	announce "updating apt's package lists" && locked /var/lib/apt as_root apt-get -qq update >&2
}

# present PROBE: a command's name, pc:NAME for pkg-config, py:MODULE, or an absolute path.
present() {
	case $1 in
	pc:*) pkg-config --exists "${1#pc:}" ;;
	py:*) python3 -c "import ${1#py:}" ;;
	/*) [ -e "$1" ] ;;
	*) PATH=$PATH:/usr/sbin:/sbin command -v "$1" ;;
	esac >/dev/null 2>&1
}

install_missing() {
	local pair missing=()

	for pair; do
		present "${pair#*=}" || missing+=("${pair%%=*}")
	done
	[ ${#missing[@]} -gt 0 ] || return 0

	if ! have_apt; then
		say "there is no apt here; install what Debian calls: ${missing[*]}"
		return 1
	fi
	announce "installing with apt: ${missing[*]}" || return 1
	as_root apt-get -qq update >&2 || say "apt's package lists could not be updated"
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}" >&2
}

# need PACKAGE=PROBE...: installs each package whose probe fails. Returns 1 if it cannot.
# The probes are under the lock too, or they could find a package that is half installed.
need() {
	if [ -r /var/lib/apt ]; then
		locked /var/lib/apt install_missing "$@"
	else
		install_missing "$@"
	fi
}

# need_build [PACKAGE=PROBE...]: what "make all double" needs, and these too.
# shellcheck disable=SC2120
need_build() {
	need gcc=cc libc6-dev=/usr/include/stdio.h make=make pkg-config=pkg-config \
		libjansson-dev=pc:jansson libxxhash-dev=pc:libxxhash zlib1g-dev=pc:zlib \
		liburing-dev=pc:liburing libnl-genl-3-dev=pc:libnl-genl-3.0 libzstd-dev=pc:libzstd \
		libminizip-dev=pc:minizip libcurl4-openssl-dev=pc:libcurl libdw-dev=pc:libdw "$@"
}

make_venv() {
	local dir=$GMM_CACHE/venv/$1 list=scripts/requirements/$1.txt

	if ! cmp -s "$list" "$dir/installed.txt" || ! "$dir/bin/python" -c '' 2>/dev/null; then
		need python3=python3 python3-venv=py:ensurepip || return 1
		notice "installing $list with pip into $dir"
		python3 -m venv --clear "$dir" >&2 &&
			"$dir/bin/pip" -q install -r "$list" >&2 &&
			cp "$list" "$dir/installed.txt" || return 1
	fi
	echo "$dir"
}

# venv NAME: prints the directory of an environment that holds scripts/requirements/NAME.txt.
venv() {
	mkdir -p "$GMM_CACHE/venv/$1" && locked "$GMM_CACHE/venv/$1" make_venv "$1"
}
