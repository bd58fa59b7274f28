# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# pip's PyTorch brings gigabytes of CUDA libraries. conda-forge has one for the CPU alone.

conda_env() {
	local dir=$GMM_CACHE/conda/transformers
	local packages=('pytorch=*=cpu_generic*' 'transformers>=4.56' pytest)

	if [ "$(cat "$dir/installed.txt" 2>/dev/null)" != "${packages[*]}" ]; then
		notice "installing ${packages[*]} with micromamba into $dir"
		rm -rf "$dir"
		micromamba create -qy -r "$dir.downloads" -p "$dir" --override-channels -c conda-forge \
			"${packages[@]}" >&2 && echo "${packages[*]}" >"$dir/installed.txt" || return 1
		rm -rf "$dir.downloads"
	fi
	echo "$dir"
}

# Prints the directory of an environment that holds transformers and PyTorch.
transformers_env() {
	if present micromamba; then
		mkdir -p "$GMM_CACHE/conda" && locked "$GMM_CACHE/conda" conda_env
	else
		venv transformers
	fi
}
