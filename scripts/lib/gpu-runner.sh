# SPDX-License-Identifier: MIT
# shellcheck shell=bash disable=SC2154,SC2317 # scripts/gpu-check sets the options and calls back
# Runs the cases of scripts/gpu-check within their time limits, and writes the report.
# It is part of a bundle, so it may use only bash, coreutils, grep, sed and setsid.

# Kills a case's remaining processes by session, since kselftest gives each test a process group.
end_session() {
	local stat line fields

	[ -n "$session" ] || return 0
	for stat in /proc/[0-9]*/stat; do
		read -r line 2>/dev/null <"$stat" || continue
		read -ra fields <<<"${line##*) }"
		[ "${fields[3]-}" != "$session" ] || kill -KILL "${line%% *}" 2>/dev/null || :
	done
	session=''
}

# run_limited SECONDS COMMAND...: sets $status.
# The output goes to files, since an orphan would hold a pipe open.
run_limited() {
	setsid timeout -k 2 "$1" bash -ec '"$@"' - "${@:2}" >"$work/out" 2>"$work/err" </dev/null &
	session=$! status=0
	wait $session 2>/dev/null || status=$?
	end_session
}

count() {
	grep -cE "$1" "$work/out" || :
}

list_case() {
	echo "$2"
}

# Whether the command line selects this case.
is_chosen() {
	local pattern

	for pattern in "${patterns[@]}"; do
		# shellcheck disable=SC2053 # it is a pattern
		[[ $1 != $pattern ]] || return 0
	done
	[ ${#patterns[@]} = 0 ]
}

check_patterns() {
	local pattern name

	for pattern in "${patterns[@]}"; do
		for name in $(cases list_case); do
			# shellcheck disable=SC2053 # it is a pattern
			[[ $name != $pattern ]] || continue 2
		done
		echo "gpu-check: there is no case $pattern; --list names them" >&2
		exit 2
	done
}

# Copies a case's result from the earlier report, unless the case is to run again.
keep_case() {
	local line ok=0 bad=0 skip=0

	line=$(sed '/^====/,$d' "$work/earlier" | grep -m1 -E "^(ok  |skip|FAIL) $2( |$)") || line=''
	if [[ $line = '' || $line = FAIL* ]] && is_chosen "$2"; then
		to_run[$2]=1 left=$((left + 1))
		return
	fi
	case $line in
	'') return ;;
	ok*) ok=1 ;;
	skip*) skip=1 ;;
	*) bad=1 ;;
	esac
	if [[ $line =~ ([0-9]+)\ passed,\ ([0-9]+)\ failed,\ ([0-9]+)\ skipped ]]; then
		ok=${BASH_REMATCH[1]} skip=${BASH_REMATCH[3]}
		bad=$((BASH_REMATCH[2] > bad ? BASH_REMATCH[2] : bad))
	fi
	passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + skip))
	echo "$line" | tee -a "$work/summary"
	sed -n "/^==== $2\$/,/^==== /{/^==== $2\$/!{/^==== /d};p}" "$work/earlier" >>"$work/details"
}

keep_output() {
	{ printf '\n==== %s\n' "$1" && cat "$work/out" "$work/err"; } >>"$work/details"
}

# A case that the total time cuts short has not failed. It and the rest are left for --resume.
run_case() {
	local kind=$1 name=$2 start=$SECONDS seconds ok=0 bad=0 skip=0 verdict=ok note='' stopped=''

	seconds=$((limit - SECONDS < $3 ? limit - SECONDS : $3))
	[[ -n ${to_run[$name]-} && $seconds -gt 0 ]] || return 0
	run_limited $seconds "${@:4}"
	[[ ! $status =~ ^(124|137)$ || $((SECONDS - start)) -lt $seconds ]] || stopped=1
	if [[ -n $stopped && $seconds != "$3" && $(count '^not ok ') = 0 ]]; then
		[[ -z $on_gpu && $kind = timed ]] || keep_output "$name"
		return
	fi
	left=$((left - 1))

	if [ "$kind" = tap ]; then
		bad=$(count '^not ok ') skip=$(count '^(ok .*|1\.\.0 )# SKIP')
		ok=$(($(count '^ok ') - $(count '^ok .*# SKIP')))
		note="$ok passed, $bad failed, $skip skipped"
	else
		ok=$((status == 0)) skip=$((status == 4))
		note=$(sed -n 's/^# end: //p' "$work/out")
	fi
	if [ -n "$stopped" ]; then
		bad=$((bad + 1)) note="stopped at its time limit${note:+; $note}"
	elif [ "$bad" = 0 ] && [[ $status != [04] || $((ok + skip)) = 0 ]]; then
		bad=1 note="exit status $status${note:+; $note}"
	elif [ $((ok + bad)) = 0 ]; then
		verdict=skip note=$(sed -n '/# SKIP /{s/.*# SKIP //p;q}' "$work/out")
		note=${note:-$(tail -n1 "$work/err")}
	fi
	[ "$bad" = 0 ] || verdict=FAIL
	passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + skip))

	if [ -n "$on_gpu" ]; then
		note+="${note:+ }($((SECONDS - start)) s)"
	elif [ "$kind" = timed ]; then
		echo "(its figures are left out: this was no GPU)" >"$work/out"
		[ $verdict != ok ] || : >"$work/err"
	fi
	printf '%-4s %-20s %s\n' $verdict "$name" "$note" | sed 's/ *$//' | tee -a "$work/summary"
	keep_output "$name"
	write_report "unfinished: $left cases have not run"
}

# Called after every case, so that an interrupted run leaves a partial report.
write_report() {
	{ cat "$work/summary" && echo "$1" && cat "$work/details"; } >"$report"
}

describe_machine() {
	run_limited $((limit / 10 + 1)) "$conformance" --head
	echo "gmm $(cat build/commit), checked on $(date -u +%F)"
	sed 's/^# //' "$work/out" "$work/err"
	if grep -q '^# driver: the test double' "$work/out"; then
		echo "THE DRIVER WAS THE TEST DOUBLE. Nothing ran on a GPU, so nothing is timed."
	elif [ $status != 0 ]; then
		echo "NO GPU COULD BE OPENED. No timings are given."
	else
		on_gpu=1
	fi
	echo
}

# One report is about one commit on one kind of machine. Its head ends at the first empty line.
check_resumable() {
	local head='1s/, checked on.*//;/^$/q'

	[ "$(sed "$head" "$work/earlier")" != "$(sed "$head" "$work/summary")" ] || return 0
	echo "gpu-check: $report is about another commit or machine; run without --resume" >&2
	exit 2
}

check() {
	passed=0 failed=0 skipped=0 left=0 on_gpu='' session=''
	declare -gA to_run=()
	export GMM_DEVICE=cuda LD_LIBRARY_PATH=$PWD/build/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
	[ -z "$double" ] || LD_LIBRARY_PATH=$PWD/build/tests/double:$LD_LIBRARY_PATH
	export on_gpu
	check_patterns
	work=$(mktemp -d)
	export TMPDIR=$work
	trap 'end_session; kill $(jobs -pr) 2>/dev/null || :; rm -rf "$work"' EXIT
	[ -n "$resume" ] || : >"$report"
	touch "$report" "$work/details"
	cp "$report" "$work/earlier"

	SECONDS=0
	"$conformance" --timeout "$limit" --hold >/dev/null 2>&1 &
	describe_machine >"$work/summary"
	[ ! -s "$work/earlier" ] || check_resumable
	cat "$work/summary"
	[ -n "$on_gpu" ] || export GMM_BENCH_MIB=32
	cases keep_case
	cases run_case
	total="$passed passed, $failed failed, $skipped skipped"
	[ $left = 0 ] || total+="; unfinished: $left cases have not run, and --resume runs them"
	write_report "$total"
	echo "$total; the report is $report"
	[ $failed = 0 ] || exit 1
	[ $left = 0 ] || exit 3
}
