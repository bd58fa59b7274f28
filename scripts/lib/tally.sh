# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Counts TAP results across suites. With $all set, what a machine lacks is a failure.

passed=0 failed=0 skipped=0
logs=build/logs
mkdir -p "$logs"

# lacks SUITE REASON
lacks() {
	if [ -n "${all-}" ]; then
		echo "FAIL $1: $2"
		failed=$((failed + 1))
	else
		echo "skip $1: $2"
		skipped=$((skipped + 1))
	fi
}

# suite NAME COMMAND...: the command prints TAP. Exit status 4 means that it lacks something,
# and 75 that the emulator failed, so that it is run again.
suite() {
	local name=$1 log=$logs/${1//[^A-Za-z0-9.]/_}.log start=$SECONDS status ok bad skip

	shift
	for _ in 1 2 3; do
		status=0
		"$@" >"$log" 2>&1 </dev/null || status=$?
		[ $status = 75 ] || break
		echo "     $name: $(tail -n1 "$log")"
	done
	if [ $status = 4 ] && ! grep -qE '^(not )?ok ' "$log"; then
		lacks "$name" "$(tail -n1 "$log")"
		return
	fi
	if ! grep -q '^not ok ' "$log" && { [ $status != 0 ] || ! grep -q '^ok ' "$log"; }; then
		echo "not ok 0 $name: exit status $status, and no test says why" >>"$log"
	fi

	bad=$(grep -c '^not ok ' "$log" || :)
	skip=$(grep -ciE '^ok .*# SKIP' "$log" || :)
	ok=$(($(grep -c '^ok ' "$log" || :) - skip))
	passed=$((passed + ok)) failed=$((failed + bad)) skipped=$((skipped + skip))

	printf '%-4s %-44s %4d ok %5d s\n' "$([ "$bad" = 0 ] && echo ok || echo FAIL)" "$name" \
		"$ok" $((SECONDS - start))
	grep -iE '^ok .*# SKIP' "$log" | sed -E 's/^ok [0-9]+ /     skip /' || :
	[ "$bad" = 0 ] || grep -v '^ok ' "$log" | tail -n 80 | sed 's/^/     /'
}

# succeeds COMMAND...: makes one TAP result of a command that prints none.
succeeds() {
	"$@" && echo "ok 1 $1"
}

summary() {
	echo "$passed passed, $failed failed, $skipped skipped"
	[ "$failed" = 0 ] && [ "$passed" != 0 ]
}
