# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Completion for gmm. It knows no command or option: it reads the program's own --help.

# _gmm_offer WORD...: offers the words that start with $word.
_gmm_offer() {
	local one

	for one; do
		[[ $one != "$word"* ]] || COMPREPLY+=("$one")
	done
}

# _gmm_value PLACEHOLDER [HELP]: offers the words that HELP lists as "a, b or c", or else files.
# Files are left to readline, which knows how to quote them.
_gmm_value() {
	local list='(([a-z0-9_]+, )+[a-z0-9_]+) or ([a-z0-9_]+$)?' choices

	if [[ ${2-} =~ $list ]]; then
		IFS=', ' read -ra choices <<<"${BASH_REMATCH[1]} ${BASH_REMATCH[3]}"
		_gmm_offer "${choices[@]}"
		return
	fi
	case ${1//[][]/} in
	'' | KEY | N | NAME | PATTERN | SIZE) ;;
	DIR) compopt -o dirnames ;;
	*) compopt -o default ;;
	esac
}

# Sets $words to the words up to the cursor, joined again where bash split them at "=" or ":".
# The last element is the start of the word being completed, or "".
_gmm_split() {
	local i rest=$COMP_LINE

	words=()
	for ((i = 0; i <= COMP_CWORD; i++)); do
		[[ $i != 0 && $rest != [[:space:]]* ]] || words+=('')
		rest=${rest#"${rest%%[![:space:]]*}"}
		rest=${rest#"${COMP_WORDS[i]}"}
		words[-1]+=${COMP_WORDS[i]}
	done
}

# _gmm_arguments COMMAND...: completes what follows the command's words.
_gmm_arguments() {
	local usage='^  gmm( [a-z-]+)+(( [A-Z[][^ ]*)*)' choice='^  (--[a-z0-9-]+) ([A-Z]*) *(.*)'
	local line i option='' ended='' count=0 operands=() last=${words[-1]}
	local -A values=([--help]='') helps=()

	while IFS= read -r line; do
		if [[ $line =~ $usage ]]; then
			IFS=' ' read -ra operands <<<"${BASH_REMATCH[2]}"
		elif [[ $line =~ $choice ]]; then
			values[${BASH_REMATCH[1]}]=${BASH_REMATCH[2]}
			helps[${BASH_REMATCH[1]}]=${BASH_REMATCH[3]}
		fi
	done < <("$program" "$@" --help 2>/dev/null)

	for ((i = $# + 1; i < ${#words[@]} - 1; i++)); do
		if [[ $option ]]; then
			option=''
		elif [[ $ended || ${words[i]} != -* ]]; then
			count=$((count + 1))
		elif [[ ${words[i]} = -- ]]; then
			ended=1
		elif [[ ${values[${words[i]}]-} ]]; then
			option=${words[i]}
		fi
	done
	[[ $option$ended || $last != --*=* ]] || option=${last%%=*}

	if [[ $option ]]; then
		_gmm_value "${values[$option]-}" "${helps[$option]-}"
	elif [[ ! $ended && $last = -* ]]; then
		_gmm_offer "${!values[@]}"
	elif ((count < ${#operands[@]})); then
		_gmm_value "${operands[count]}"
	elif [[ ${operands[*]} = *...* ]]; then
		_gmm_value "${operands[-1]}"
	elif [[ ! $ended ]]; then
		_gmm_offer "${!values[@]}"
	fi
}

_gmm() {
	local program=${1/#\~\//$HOME/} word=$2 usage='^  gmm ([a-z-]+)( ([a-z-]+))?'
	local words line names=() verbs=()

	COMPREPLY=()
	_gmm_split
	while IFS= read -r line; do
		[[ $line =~ $usage ]] || continue
		names+=("${BASH_REMATCH[1]}")
		[[ ${BASH_REMATCH[1]} != "${words[1]}" ]] || verbs+=("${BASH_REMATCH[3]}")
	done < <("$program" --help 2>/dev/null)

	if ((${#words[@]} == 2)); then
		_gmm_offer "${names[@]}" --help --version
	elif ((${#verbs[@]} == 0)); then
		return 0
	elif [[ ! ${verbs[0]} ]]; then
		_gmm_arguments "${words[1]}"
	elif ((${#words[@]} == 3)); then
		_gmm_offer "${verbs[@]}"
	else
		_gmm_arguments "${words[@]:1:2}"
	fi
}

complete -F _gmm gmm
