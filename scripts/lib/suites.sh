# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/test uses the lists, and sets $cuda, $runtime and $level
# The commands of scripts/test's jobs. They run side by side, so only a step may build in a folder
# that others use.
. scripts/lib/transformers.sh

core=(storage pool stream stream_order pool_random cast_cache tensor_list file graph graph_random
	capture sleep discard)
files=(load load_map load_pipeline loader save writer async shared shared_build shared_evict)
anywhere=("${core[@]}" "${files[@]}" cast graph_file graph_cache internal counters trace_record purge rcache)
on_host=("${anywhere[@]}" commit damage trace scaling)
only_on_double=(cuda interop failure registration torch_shim reclaim pinning peer shared_device)
on_double=("${anywhere[@]}" "${only_on_double[@]}")
with_module=(storage pool stream graph module hazards counters purge contexts rcache rcache_hazards)
threaded=(storage pool stream stream_order pool_random cast_cache tensor_list file graph capture "${files[@]}"
	graph_cache internal counters trace_record purge contexts rcache peer sleep discard)

have_nvcc() {
	[ -n "$cuda" ] || { echo "there is no nvcc; install the CUDA toolkit" && return 4; }
}

have_headers() {
	[ -n "${KERNEL_SOURCE-}" ] || scripts/kernels source ||
		{ echo "kselftest's headers are missing; set KERNEL_SOURCE to a kernel tree" && return 4; }
}

no_backport() {
	echo "enable bookworm-security, and delete $GMM_CACHE/kernels/list" && return 4
}

# build FOLDER [SETTING | GOAL]...
build() {
	make -s -j"$(nproc)" O="$1" "${@:2}"
}

# build_all FOLDER [SETTING]...: whatever the suites run. The headers may still be on their way.
build_all() {
	build "$@" all cast-tests save-tests cublas-example \
		${cuda:+double ptx-double conformance recorder-tests cublas-tests} || return
	! have_headers || build "$@" tests ${runtime:+watch-runtime}
}

build_threaded() {
	! have_headers || build build/tsan SANITIZE=thread lib-tests ${cuda:+double}
}

# programs BUILD host|cuda NAME...: sets $run to a command that runs those tests on that backend.
# A name is one of tests/lib, or FOLDER/NAME.
programs() {
	local name

	run=(env GMM_DEVICE="$2")
	[ "$2" = host ] || run+=(LD_LIBRARY_PATH="$PWD/$1/tests/double")
	run+=(tests/run)
	for name in "${@:3}"; do
		[[ $name = */* ]] || name=lib/$name
		run+=("$1/tests/${name}_test")
	done
}

# library BUILD host|cuda NAME...
library() {
	programs "$@" && "${run[@]}"
}

# with_setting VARIABLE=VALUE NAME...: on the double.
with_setting() {
	echo "# $1"
	programs build cuda "${@:2}" && env "$1" "${run[@]}"
}

switches() {
	sed -n 's/^\tX(\([a-z_]*\),.*/\1/p' tests/double/switches.h
}

# switch_group 1|2|3|4
switch_group() {
	switches | sed -n "$1~4p" | paste -sd,
}

# switched SETTINGS
switched() {
	with_setting CUDA_DOUBLE="$1" "${core[@]}" "${only_on_double[@]}"
}

# The tests that launch libgmm's own kernels, which run from its PTX for each architecture.
on_ptx() {
	local driver

	build/tests/double/ptx/cvt_test || return
	programs build cuda cast tensor_list cast_cache stream graph save discard graph_import/reload
	for driver in build/tests/double/ptx/*/libcuda.so.1; do
		say "with $driver"
		"${run[@]/%build\/tests\/double/${driver%/*}}" || return
	done
}

# in_guest KERNEL BUILD COMMAND...: an emulator is slow to unpack, so it gets only the programs that
# the command or the array $also names, and what they load.
in_guest() {
	local path with=()

	for path in "$2"/{bin,lib,tests/double/libcuda.so.1,tests/graph_import/loader,tests/preload} \
		"${also[@]}" "${@:3}"; do
		[[ $path != */* || ! -e $path ]] || with+=(--with "$path")
	done
	scripts/guest --kernel "$1" --timeout 1800 "${with[@]}" -- "${@:3}"
}

# module KERNEL
module() {
	in_guest "$1" build tests/run build/tests/kmod/*
}

# library_in_guest KERNEL BUILD host|cuda NAME...
library_in_guest() {
	programs "${@:2}" && in_guest "$1" "$2" "${run[@]}"
}

# python_in_guest KERNEL: the distribution's Python, since it and its NumPy are small and compiled.
python_in_guest() {
	local python=/usr/bin/python3 numpy=/usr/lib/python3/dist-packages/numpy standard

	need python3=$python python3-numpy=$numpy || return 4
	standard=$($python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))') || return
	scripts/guest --kernel "$1" --timeout 1800 --with $python --with "$standard" --with $numpy \
		--with build/lib --with libgmm/python/libgmm \
		--with tests/python_package/in_guest.py --with tests/python_package/sparse.py -- \
		env GMM_LIBRARY=build/lib/libgmm.so PYTHONPATH="$PWD/libgmm/python" \
		$python tests/python_package/in_guest.py
}

# watch_in_guest KERNEL CLIENT...
watch_in_guest() {
	local also=(build/tests/watch/{linked,lookup,runtime,corner_cases})

	in_guest "$1" build env LD_LIBRARY_PATH="$PWD/build/tests/double" GMM_WATCH_CLIENTS="${*:2}" \
		tests/run build/tests/watch/watch_test
}

# The examples of the registration cache, with real io_uring buffers and real verbs.
rcache_in_guest() {
	local kernel rdma path with=()

	need iproute2=rdma ibverbs-providers=/etc/libibverbs.d/rxe.driver || return 4
	kernel=$(scripts/kernels fetch rdma) && rdma=$(PATH=$PATH:/usr/sbin:/sbin command -v rdma) ||
		return
	for path in build/examples/rcache_{io_uring,verbs} "$kernel/modules" "$rdma" \
		/etc/libibverbs.d/rxe.driver /usr/lib/*/libibverbs/librxe-*.so; do
		with+=(--with "$path")
	done
	scripts/guest --kernel rdma "${with[@]}" -- \
		tests/examples/rcache_guest.sh build "$kernel/modules" "$rdma"
}

# What a sanitizer would distort: it poisons every gigabyte, and makes system calls of its own.
unsanitized() {
	library build host fragmentation bulk cast_cache || return
	[ -z "$cuda" ] || { library build cuda fragmentation && with_setting CUDA_DOUBLE=no_vmm fragmentation; }
}

# neon [ARGUMENT]...
neon() {
	local folder=build/neon${1:+-$1}

	need_arm64 || return 4
	# It needs no library, and pkg-config would name this machine's headers.
	build "$folder" CC=aarch64-linux-gnu-gcc PKG_CONFIG=false LDFLAGS=-static NVCC= \
		"$folder/tests/cast/isa" &&
		qemu-aarch64 "$folder/tests/cast/isa" "$@"
}

need_arm64() {
	need gcc-aarch64-linux-gnu=aarch64-linux-gnu-gcc qemu-user=qemu-aarch64 \
		libc6-dev-arm64-cross=/usr/aarch64-linux-gnu/include/stdio.h
}

# pytest_suite NAME BUILD COMMAND...: the command runs pytest, and gets more of its arguments.
pytest_suite() {
	local -x GMM_TEST_ALL=''

	[ "$level" -lt 1 ] || GMM_TEST_ALL=1
	GMM_BUILD=$2 COLUMNS=200 "${@:3}" -q -rpfEsxX --no-fold-skipped \
		--basetemp "build/pytest-$1" -o tmp_path_retention_policy=none |
		sed -E -e 's/^PASSED /ok 1 /' -e 's/^(FAILED|ERROR) /not ok 1 /' \
			-e 's/^SKIPPED (.*) - Skipped: /ok 1 \1 # SKIP /' -e '/^(not )?ok /!s/^/# /'
}

# The testpaths of pyproject.toml: every pytest file but those of the Python package.
commands() {
	local env
	local -x GMM_TEST_TRANSFORMERS=''

	env=$(venv test) || return 4
	need python3-docutils=rst2man man-db=man groff-base=groff kmod=modinfo openssl=openssl || :
	if [ "$level" -ge 1 ]; then
		GMM_TEST_TRANSFORMERS=$(transformers_env) || :
		need chromium=chromium || :
		[ "$(uname -m)" = aarch64 ] || need_arm64 || :
	fi
	pytest_suite python build/asan "$env/bin/python" -B -m pytest
}

# Without a sanitizer, since Python is not built with one.
package() {
	local env

	env=$(transformers_env) || return 4
	need ccache=ccache || :
	pytest_suite package build "$env/bin/python" -B -m pytest tests/python_package -m 'not cuda'
}

integrations() {
	local env

	env=$(venv torch-2.16) || return 4
	HF_HUB_DISABLE_TELEMETRY=1 pytest_suite integrations build \
		"$env/bin/python" -B -m pytest tests/integrations -m 'not cuda'
}

# pytorch NAME VERSION SETTINGS ARGUMENT...: the package's tests, with PyTorch on two devices.
pytorch() {
	echo "# PyTorch $2, CUDA_DOUBLE=devices=2,$3"
	CUDA_DOUBLE=devices=2,$3 pytest_suite "$1" build \
		scripts/on-double --torch="$2" "${under[@]}" python -B -m pytest tests/python_package "${@:4}"
}

# The same under "gmm watch", which must change nothing and must see the pins.
watched_pytorch() {
	local report=build/logs/watch-$1.json
	local under=(build/bin/gmm watch --json --report "$report" --)

	pytorch "$@" && grep -qE '"pins": [1-9].*"faults": \[\], "uncertain": \[\]' "$report"
}

decode_example() {
	HF_HUB_DISABLE_TELEMETRY=1 scripts/on-double python -B libgmm/examples/decode.py build/decode &&
		echo "ok 1 distilgpt2 decodes from a saved graph, which refuses a freed weight"
}

# The device has room for either model, and not for both. The worker may read a hundredth of one.
switch_example() {
	local said

	said=$(HF_HUB_DISABLE_TELEMETRY=1 CUDA_DOUBLE=memory=512 GMM_SHARED_DIR=build/switch-cache \
		scripts/on-double python -B libgmm/examples/switch.py build/switch) && echo "$said" &&
		grep -qE 'restarted, read [0-9]{1,6} bytes' <<<"$said" &&
		echo "ok 1 two real models take turns, and a worker restarts on resident weights"
}

# Two of them, away from the tree; other suites run the rest. The runner needs GNU timeout.
installed_tests() {
	make -s kselftest && scripts/guest --with build/kselftest --with /usr/bin/timeout -- \
		build/kselftest/run_kselftest.sh -t gmm:uapi -t libgmm:graph_test
}

# A machine without the toolkit must get a working host backend, and the reason for the rest.
without_toolkit() {
	build build/host NVCC= CFLAGS=-Og || return
	GMM_DEVICE=host build/host/examples/demo model build/host/model || return
	{ LD_LIBRARY_PATH=build/tests/double build/host/bin/gmm load build/host/model 2>&1 || :; } |
		grep 'built without the CUDA toolkit'
}

# succeeds COMMAND...: makes one TAP result of a command that prints none.
succeeds() {
	"$@" && echo "ok 1 $1"
}
