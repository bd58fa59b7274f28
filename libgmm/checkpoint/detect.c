// SPDX-License-Identifier: MIT
/* What people have in hand when they believe that they have a safetensors file. */
#include <string.h>

#include "checkpoint/shard.h"

static const struct {
	const char *magic, *advice;
} kinds[] = {
	{ "version https://git-lfs",
	  "this is a Git LFS pointer, not the model; run \"git lfs pull\"" },
	{ "PK\3\4", "this is a zip archive, as torch.save writes; convert it to safetensors" },
	{ "\x80\2",
	  "this is a Python pickle, as torch.save once wrote; convert it to safetensors" },
	{ "GGUF", "this is a GGUF file, not safetensors" },
	{ "\x93NUMPY", "this is a NumPy array, not safetensors" },
	{ "\x89HDF", "this is an HDF5 file, not safetensors" },
	{ "\x1f\x8b", "this is a gzip file; unpack it first" },
	{ "<", "this is an HTML page, not the model; download the raw file" },
	{ "{", "this is JSON text, such as an index or a config; name a .safetensors file" },
};

size_t text_lead(const char *bytes, size_t size)
{
	static const char bom[] = "\xef\xbb\xbf";
	size_t at = size >= strlen(bom) && !memcmp(bytes, bom, strlen(bom)) ? strlen(bom) : 0;

	while (at < size && bytes[at] && strchr(" \t\r\n", bytes[at]))
		at++;
	return at;
}

const char *sniff(const char *bytes, size_t size)
{
	size_t at = text_lead(bytes, size);

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		size_t length = strlen(kinds[i].magic);

		if (size - at >= length && !memcmp(bytes + at, kinds[i].magic, length))
			return kinds[i].advice;
	}
	return NULL;
}
