// SPDX-License-Identifier: MIT
/*
 * An entry that is built from URLs or from a distributed checkpoint has no files to stat(). It
 * records their versions instead, and each attach opens the checkpoint to compare them.
 */
#include <string.h>

#include "shared/shared.h"

bool shared_is_versioned(const struct gmm_checkpoint *checkpoint)
{
	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		if (!source_is_file(checkpoint->shards[i].source))
			return true;
	return false;
}

static uint64_t mix(uint64_t digest, uint64_t value)
{
	return checksum((uint64_t[]){ digest, value }, 2 * sizeof(value));
}

int shared_version(const struct gmm_checkpoint *checkpoint, uint64_t *out)
{
	*out = 0;
	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		struct source *s = checkpoint->shards[i].source;
		const uint64_t version = s->ops->version ? s->ops->version(s) : 0;

		if (!s->ops->version || version != s->ops->version(s))
			return fail(
				-EOPNOTSUPP,
				"%s: it has no strong ETag or reliable times, so a change would go unnoticed",
				s->name);
		*out = mix(*out, version);
	}
	/* All that an index decides is which shard each tensor comes from. */
	for (size_t i = 0; i < checkpoint->entries.count; i++) {
		const struct entry *entry = checkpoint->entries.at[i];

		*out = mix(*out, checksum(entry->name, strlen(entry->name)) +
					 (entry->shard - checkpoint->shards));
	}
	return 0;
}
