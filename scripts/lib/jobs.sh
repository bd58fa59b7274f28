# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Runs jobs in parallel. They start in the order of their declaration, each once the jobs that it
# needs have ended. A job's output goes to $logs/NAME.log.
#
# As for kselftest, exit status 4 means that the machine lacks something, which the last line names.
# 75 means that the emulator failed or was starved of CPU, and the job is retried. A job that exits
# with 75 every time has failed.

logs=build/logs
declared=()
declare -A needs_of=() command_of=() status_of=() running=()

# job NAME NEEDS COMMAND...: NEEDS is one word, which lists other jobs.
job() {
	declared+=("$1")
	needs_of[$1]=$2
	command_of[$1]=$(printf '%q ' "${@:3}")
}

attempt() {
	local status

	for _ in 1 2 3; do
		status=0
		eval "${command_of[$1]}" >"$logs/$1.log" 2>&1 </dev/null || status=$?
		[ $status = 75 ] || break
		notice "$1: $(tail -n1 "$logs/$1.log")"
	done
	return $status
}

start() {
	(
		# A background job would ignore these, and so would every test under it.
		trap - INT QUIT
		TIMEFORMAT='%0R %0U %0S'
		{ time attempt "$1"; } 2>"$logs/$1.time"
	) &
	running[$1]=$!
}

# Waits for a job to end, and calls on_end NAME STATUS for each that has.
reap() {
	local name

	wait -n || :
	for name in "${!running[@]}"; do
		! kill -0 "${running[$name]}" 2>/dev/null || continue
		status_of[$name]=0
		wait "${running[$name]}" || status_of[$name]=$?
		unset "running[$name]"
		on_end "$name" "${status_of[$name]}"
	done
}

# Fails if the job must wait. If it can never run, calls on_blocked NAME NEED STATUS.
try_to_start() {
	local need

	for need in ${needs_of[$1]}; do
		[ -n "${status_of[$need]-}" ] || return 1
		[ "${status_of[$need]}" != 0 ] || continue
		on_blocked "$1" "$need" "${status_of[$need]}"
		return 0
	done
	start "$1"
}

process_tree() {
	local child children

	echo "$1"
	children=$(grep -ls "^PPid:.$1\$" /proc/[0-9]*/status | cut -d/ -f3) || :
	for child in $children; do
		process_tree "$child"
	done
}

# Jobs stay in the terminal's process group, where sudo can ask for a password.
stop_jobs() {
	local pid

	for pid in "${running[@]}"; do
		process_tree "$pid"
	done | xargs -r kill 2>/dev/null || :
}

# run_jobs AT_ONCE NAME...: those jobs, and the ones that they need, which must need no others.
run_jobs() {
	local name wanted=" ${*:2} " queue=() i

	for name in "${@:2}"; do
		wanted+="${needs_of[$name]} "
	done
	for name in "${declared[@]}"; do
		[[ $wanted != *" $name "* ]] || queue+=("$name")
	done

	mkdir -p "$logs"
	trap stop_jobs EXIT
	trap 'exit 130' INT
	while [ $((${#queue[@]} + ${#running[@]})) != 0 ]; do
		for i in "${!queue[@]}"; do
			[ ${#running[@]} -lt "$1" ] || break
			! try_to_start "${queue[i]}" || unset 'queue[i]'
		done
		reap
	done
}
