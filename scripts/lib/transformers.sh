# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# What comes from conda-forge.

# conda_env NAME PACKAGE...
conda_env() {
	local dir=$GMM_CACHE/conda/$1 packages=("${@:2}")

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
# pip's PyTorch brings gigabytes of CUDA libraries. conda-forge has one for the CPU alone.
transformers_env() {
	if present micromamba; then
		mkdir -p "$GMM_CACHE/conda" && locked "$GMM_CACHE/conda" \
			conda_env transformers 'pytorch=*=cpu_generic*' 'transformers>=4.56' pytest
	else
		venv transformers
	fi
}

# Prints the path of an rclone that can serve S3, which Debian 12's cannot.
s3_server() {
	local env

	present micromamba || { say "there is no micromamba to install rclone with" && return 1; }
	mkdir -p "$GMM_CACHE/conda" &&
		env=$(locked "$GMM_CACHE/conda" conda_env rclone 'rclone>=1.65') && echo "$env/bin/rclone"
}
