# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Counts and prints the results of jobs. A suite is a job that prints TAP; a step only prepares.
# With $strict set, what a machine lacks is a failure.
. scripts/lib/jobs.sh

passed=0 failed=0 skipped=0 failures=()
declare -A is_step=()

# step NAME COMMAND...
step() {
	is_step[$1]=1
	job "$1" '' "${@:2}"
}

# lacks SUITE REASON
lacks() {
	if [ -n "${strict-}" ]; then
		echo "FAIL $1: $2"
		failed=$((failed + 1)) failures+=("$1: $2")
	else
		echo "skip $1: $2"
		skipped=$((skipped + 1))
	fi
}

# heading VERDICT NAME RESULT
heading() {
	local wall user system

	read -r wall user system <"$logs/$2.time" || :
	printf '%-4s %-24s %7s %5d s %5d s of CPU\n' "$@" $((wall)) $((user + system))
}

count() {
	local name=$1 status=$2 log=$logs/$1.log ok bad skip

	if ! grep -aq '^not ok ' "$log" && { [ "$status" != 0 ] || ! grep -aq '^ok ' "$log"; }; then
		printf '\nnot ok 0 exit status %s, and no test says why\n' "$status" >>"$log"
	fi
	bad=$(grep -ac '^not ok ' "$log" || :)
	skip=$(grep -aciE '^ok .*# SKIP' "$log" || :)
	ok=$(($(grep -ac '^ok ' "$log" || :) - skip))
	passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + skip))

	heading "$([ "$bad" = 0 ] && echo ok || echo FAIL)" "$name" "$ok ok"
	grep -aiE '^ok .*# SKIP' "$log" | sed -E 's/^ok [0-9]+ /     skip /' || :
	[ "$bad" != 0 ] || return 0
	grep -av '^ok ' "$log" | tail -n 80 | sed 's/^/     /'
	mapfile -t -O ${#failures[@]} failures < <(grep -a -m3 '^not ok ' "$log" |
		sed -E "s/^not ok [0-9]* ?/$name: /" | cut -c1-200)
	[ "$bad" -le 3 ] || failures+=("$name: and $((bad - 3)) more")
}

# on_end NAME STATUS
on_end() {
	if [ "$2" = 4 ] && ! grep -aqE '^(not )?ok ' "$logs/$1.log"; then
		# Each suite that needs a step reports what is missing itself.
		[ -n "${is_step[$1]-}" ] || lacks "$1" "$(tail -n1 "$logs/$1.log")"
	elif [ -z "${is_step[$1]-}" ]; then
		count "$1" "$2"
	elif [ "$2" = 0 ]; then
		heading made "$1" ''
	else
		heading FAIL "$1" ''
		grep -avE '^  [A-Z]+ +build/' "$logs/$1.log" | tail -n 80 | sed 's/^/     /' || :
		failed=$((failed + 1))
		failures+=("$1: $(grep -a -m1 'error: ' "$logs/$1.log" || tail -n1 "$logs/$1.log")")
	fi
}

# on_blocked SUITE STEP STATUS
on_blocked() {
	if [ "$3" = 4 ]; then
		lacks "$1" "$(tail -n1 "$logs/$2.log")"
	else
		echo "     $1 was not run, since $2 failed"
	fi
}

# Repeats the failures and prints the totals. Both are saved in $logs/summary.
summary() {
	{
		[ "$failed" = 0 ] || printf 'FAIL %s\n' "${failures[@]}"
		echo "$passed passed, $failed failed, $skipped skipped"
	} >"$logs/summary"
	echo
	cat "$logs/summary"
	[ "$failed" = 0 ] && [ "$passed" != 0 ]
}
