// SPDX-License-Identifier: MIT
/* The files of torch.save as a checkpoint format. A shard keeps only the text of the names. */
#include <string.h>

#include "checkpoint/torch/torch_file.h"

#define ZIP_MAGIC "PK\3\4"
/* A pickled long. From protocol 4 on, a frame's length precedes it. */
#define LEGACY_MAGIC "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
/* What an opcode or a step of the walk counts for in the limit on all shards' headers. */
#define STEP_COST 8

static bool is_zip(const char magic[MAGIC_SIZE])
{
	return !memcmp(magic, ZIP_MAGIC, strlen(ZIP_MAGIC));
}

static bool match(const char magic[MAGIC_SIZE])
{
	return is_zip(magic) ||
	       (*magic == '\x80' && memmem(magic, MAGIC_SIZE, LEGACY_MAGIC, strlen(LEGACY_MAGIC)));
}

static uint64_t header_size(const char magic[MAGIC_SIZE])
{
	return 0;
}

static int read_header(struct shard *shard)
{
	struct torch_file file = { shard->source };
	int ret = is_zip(shard->magic) ? torch_read_zip(&file) : torch_read_legacy(&file);

	if (!ret)
		ret = torch_list_names(&file) ?: torch_make_entries(&file, shard);
	shard->format_data = file.text.at;
	shard->more_header_size = file.text.count + shard->views.count * sizeof(struct view) +
				  STEP_COST * (file.pickle.opcodes + file.steps);
	pickle_clear(&file.pickle);
	free(file.storages.at);
	free(file.tensors.at);
	free(file.dims.at);
	free(file.notes.at);
	return ret;
}

const struct format_ops torch_format = {
	.match = match,
	.header_size = header_size,
	.read_header = read_header,
	.release = free,
};
