# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Bash completion for gmmstat. It does not need the bash-completion package.

_gmmstat() {
	local word=$2 before=$3 words='--pid --events --json --prometheus --help --version'

	# Bash makes three words of --pid=12.
	[ "$before" != = ] || before=${COMP_WORDS[COMP_CWORD - 2]}
	[ "$word" != = ] || word=
	if [[ $before = --pid || $before = -p ]]; then
		# The quotes in a name are escaped, so no name can pass for a key.
		words=$("${1/#\~/$HOME}" --json 2>/dev/null | grep -o '{"pid": [0-9]*' | cut -d' ' -f2)
	fi
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -F _gmmstat gmmstat
