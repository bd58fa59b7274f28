// SPDX-License-Identifier: MIT
#include <string.h>

#include "checkpoint/shard.h"

int shard_open(struct shard *shard, struct source *source)
{
	int ret;

	*shard = (struct shard){ source };
	ret = source_read(source, shard->magic, min_u64(source->size, MAGIC_SIZE), 0);
	for (size_t i = 0; !ret && !shard->format && checkpoint_formats[i]; i++)
		if (checkpoint_formats[i]->match(shard->magic))
			shard->format = checkpoint_formats[i];
	return ret;
}

int shard_read_header(struct shard *shard)
{
	const char *advice = shard->format ? NULL : checkpoint_detect_other(shard->magic);

	if (advice)
		return fail(-EBADMSG, "%s", advice);
	shard->format = shard->format ?: checkpoint_formats[0];
	return shard->format->read_header(shard);
}

int shard_check_safetensors(const struct shard *shard)
{
	if (shard->format && shard->format != &safetensors_format)
		return fail(-EBADMSG,
			    "it starts like a file of torch.save, and must be safetensors");
	return 0;
}

void shard_close(struct shard *shard)
{
	if (shard->format_data)
		shard->format->release(shard->format_data);
	source_close(shard->source);
	metadata_clear(&shard->metadata);
	metadata_clear(&shard->copies);
	metadata_clear(&shard->unsupported);
	free(shard->crcs.at);
	free(shard->span);
	free(shard->entries.at);
	free(shard->dims.at);
	free(shard->names.slots);
	free(shard->views.at);
}

const char *shard_value(const struct shard *shard, const char *key)
{
	const struct metadata_pair *pair = metadata_find(&shard->metadata, key);

	return pair ? pair->value : NULL;
}

int shard_check_version(const struct shard *shard)
{
	const char *version = shard_value(shard, FORMAT_KEY);

	if (version && strcmp(version, FORMAT_VERSION) != 0)
		return fail(-EOPNOTSUPP,
			    "its " FORMAT_KEY " is \"%.20s\", which needs a newer libgmm", version);
	return 0;
}
