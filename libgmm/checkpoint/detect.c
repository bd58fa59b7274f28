// SPDX-License-Identifier: MIT
/* Lists the checkpoint formats, and recognises the files that people mistake for one. */
#include <string.h>

#include "checkpoint/shard.h"

#define PLAIN_PICKLE "this is a Python pickle, but not a whole file of torch.save"

const struct format_ops *const checkpoint_formats[] = { &safetensors_format, &torch_format, NULL };

static const struct {
	const char *magic, *advice;
} kinds[] = {
	{ "version https://git-lfs",
	  "this is a Git LFS pointer, not the model; run \"git lfs pull\"" },
	{ "\x80\2", PLAIN_PICKLE },
	{ "\x80\3", PLAIN_PICKLE },
	{ "\x80\4", PLAIN_PICKLE },
	{ "\x80\5", PLAIN_PICKLE },
	{ "L119547037146038801333356L",
	  "torch.save wrote this with a pickle protocol before 2; save it again with the default" },
	{ "././@PaxHeader",
	  "this is a tar archive, as the first releases of PyTorch saved; load and save it with PyTorch" },
	{ "GGUF", "this is a GGUF file, not safetensors" },
	{ "\x93NUMPY", "this is a NumPy array, not safetensors" },
	{ "\x89HDF", "this is an HDF5 file, not safetensors" },
	{ "\x1f\x8b", "this is a gzip file; unpack it first" },
	{ "<", "this is an HTML page, not the model; download the raw file" },
	{ "{", "this is JSON text, such as an index or a config; name a .safetensors file" },
};

size_t checkpoint_text_start(const char magic[MAGIC_SIZE])
{
	static const char bom[] = "\xef\xbb\xbf";
	size_t at = memcmp(magic, bom, strlen(bom)) ? 0 : strlen(bom);

	while (at < MAGIC_SIZE && magic[at] && strchr(" \t\r\n", magic[at]))
		at++;
	return at;
}

const char *checkpoint_detect_other(const char magic[MAGIC_SIZE])
{
	size_t at = checkpoint_text_start(magic);

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		size_t length = strlen(kinds[i].magic);

		if (MAGIC_SIZE - at >= length && !memcmp(magic + at, kinds[i].magic, length))
			return kinds[i].advice;
	}
	return NULL;
}
