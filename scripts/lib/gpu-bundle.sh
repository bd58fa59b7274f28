# SPDX-License-Identifier: MIT
# shellcheck shell=bash disable=SC2154 # scripts/gpu-check sets $conformance
# Builds what scripts/gpu-check runs, and packs it into a bundle. Needs the source tree.

collect_bench() {
	[ "$4" != bench ] || [ ! -e "tools/bench/$5.c" ] || benches+=("build/bench/$5")
}

# For a machine that has PyTorch and no pytest. It is all pure Python.
copy_pytest() {
	local env

	env=$(venv test)
	rm -rf build/pytest
	mkdir build/pytest
	cp -R "$env"/lib/python3*/site-packages/{{,_}pytest,py.py,iniconfig,packaging,pluggy,pygments} \
		build/pytest
	find build/pytest -name __pycache__ -prune -exec rm -r {} +
}

build() {
	. scripts/lib/common.sh
	[ -n "$(make -s print-nvcc)" ] || die "there is no nvcc; install the CUDA toolkit"
	need_build g++=g++ libjemalloc-dev=pc:jemalloc
	benches=(build/bench/cast build/bench/io)
	cases collect_bench
	make -s -j"$(nproc)" all lib-tests watch-tests conformance double cublas-example \
		"${benches[@]}" >&2
	copy_pytest
	{ git describe --always --dirty 2>/dev/null || echo unknown; } >build/commit
}

# Bundles the libraries that the programs load, except cuBLAS and glibc: a driver needs its host's
# own glibc.
bundle() {
	local left_out='ld-[^/]*|lib(c|dl|m|pthread|rt|cuda|cublas|cublasLt|gmm)' files megabytes

	files=(build/commit build/{bin,lib,examples}/* build/tests/{lib,graph_import}/*_test
		build/tests/graph_import/loader "${benches[@]}" "$conformance" build/tests/double/libcuda.so.1
		build/tests/watch/{watch_test,linked,lookup,cudart}
		scripts/gpu-check scripts/lib/gpu-runner.sh tools/bench/*.py libgmm/examples/*.py)
	mkdir -p "$1"
	cp -L --parents -t "$1" "${files[@]}"
	strip --strip-debug "$1"/build/tests/{{lib,graph_import}/*_test,double/libcuda.so.1} \
		"$1"/build/{lib,examples}/*
	find libgmm/python/libgmm tests/{python_package,support/public_api.py} build/pytest -name '*.py' \
		-exec cp --parents -t "$1" pyproject.toml {} +
	. scripts/lib/initramfs.sh
	libraries "${files[@]}" | grep -vE "/($left_out)\.so[^/]*$" |
		xargs -d'\n' cp -L -t "$1/build/lib"
	megabytes=$(($(du -sb "$1" | cut -f1) / 1000000 + 1))
	[ $megabytes -le 40 ] || die "$1 holds $megabytes MB, and the limit is 40"
	say "packed under $megabytes MB into $1"
}
