# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Lists what a guest needs to find this machine's files at the same paths.

# route PATH: prints every directory and symlink on the way to an absolute PATH, and its target.
route() {
	local part parts target here=

	IFS=/ read -ra parts <<<"$1"
	for part in "${parts[@]}"; do
		case $part in
		'' | .) continue ;;
		..) here=${here%/*} && continue ;;
		esac
		[ -e "$here/$part" ] || return 0
		echo "$here/$part"
		if [ -L "$here/$part" ]; then
			target=$(readlink "$here/$part")
			[[ $target = /* ]] || target=$here/$target
			route "$target"
			here=$(realpath "$target")
		else
			here=$here/$part
		fi
	done
}

# libraries PATH...: the shared libraries that the programs and libraries under them load.
libraries() {
	{ find "$@" -xtype f \( -perm -u+x -o -name '*.so*' \) -exec ldd {} + 2>/dev/null || :; } |
		sed -nE 's|^\t(.* => )?(/.*) \(0x[0-9a-f]+\)$|\2|p' | sort -u
}

# closure PATH...: those files and directories, and all that they depend on, parents first.
closure() {
	local path real

	mapfile -t real < <(realpath "$@")
	{
		find "${real[@]}"
		{
			printf '%s\n' "$@"
			find "${real[@]}" -type l
			libraries "${real[@]}"
		} | while read -r path; do
			route "$path"
		done
	} | LC_ALL=C sort -u
}

# archive DIR: the paths on stdin, taken from under DIR, as an initramfs.
archive() {
	sed 's|^/||' | (cd "$1" && cpio --quiet -o -H newc -R 0:0)
}
