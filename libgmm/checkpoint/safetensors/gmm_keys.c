// SPDX-License-Identifier: MIT
/*
 * Reads gmm's metadata, as far as it can be trusted. A header whose checksum matches is gmm's. One
 * that should have a checksum and has none was rewritten by another tool. Release 1.0 wrote none,
 * so there a contradiction is either that or damage.
 */
#include <inttypes.h>
#include <string.h>

#include "checkpoint/shard.h"

int entry_verify(const struct entry *entry, uint64_t offset, const void *chunk, size_t size)
{
	char sum[SUM_DIGITS];

	if (!entry->sums)
		return 0;
	sum_print(sum, checksum(chunk, size));
	if (!memcmp(sum, entry->sums + offset / CHUNK_SIZE * SUM_DIGITS, SUM_DIGITS))
		return 0;
	return fail(-EBADMSG,
		    "tensor \"%.200s\" does not match its checksum, in the %zu bytes from %" PRIu64
		    " on: the file is damaged, or another tool has %s, in which case turn "
		    "verification off",
		    entry->name, size, offset,
		    entry->shard->has_header_sum ? "written into it in place" :
						   "rewritten it and kept gmm's metadata");
}

static bool layout_matches(const struct shard *shard, const char *recorded)
{
	char text[SUM_DIGITS + 1] = "";
	uint64_t digest = 0;

	for (size_t i = 0; i < shard->entries.count; i++) {
		const struct entry *entry = &shard->entries.at[i];

		if (entry_bytes(entry))
			digest = layout_add(digest, entry->name, entry->dtype, entry->ndim,
					    entry->shape);
	}
	sum_print(text, digest);
	return !strcmp(text, recorded);
}

static int read_sums(struct shard *shard, const json_t *sums)
{
	size_t at = 0;

	for (size_t i = 0; i < shard->entries.count; i++)
		at += div_up(entry_bytes(&shard->entries.at[i]), CHUNK_SIZE) * SUM_DIGITS;
	if (at != json_string_length(sums))
		return fail(-EBADMSG,
			    "its " CHECKSUMS_KEY " has %zu digits, and its data needs %zu",
			    json_string_length(sums), at);

	at = 0;
	for (size_t i = 0; i < shard->entries.count; i++) {
		shard->entries.at[i].sums = json_string_value(sums) + at;
		at += div_up(entry_bytes(&shard->entries.at[i]), CHUNK_SIZE) * SUM_DIGITS;
	}
	shard->flags |= GMM_ENTRY_CHECKSUMS;
	return 0;
}

/* Also without views, since damage to their key's name looks like that. */
static bool views_sum_matches(const struct shard *shard)
{
	const json_t *views = json_object_get(shard->metadata, VIEWS_KEY);
	const char *recorded = shard_value(shard, VIEWS_SUM_KEY);
	char text[SUM_DIGITS + 1] = "";

	sum_print(text, checksum(json_string_value(views) ?: "", json_string_length(views)));
	return recorded && !strcmp(text, recorded);
}

/* Whether a key differs from @wanted in one byte. */
static bool has_misspelt_key(const struct shard *shard, const char *wanted)
{
	const char *key;
	json_t *value;

	json_object_foreach(shard->metadata, key, value) {
		size_t differences = 0;

		if (strlen(key) != strlen(wanted))
			continue;
		for (size_t i = 0; key[i]; i++)
			differences += key[i] != wanted[i];
		if (differences == 1)
			return true;
	}
	return false;
}

/* All that can be checked of a header without a checksum. NULL if nothing is wrong. */
static const char *find_mismatch(const struct shard *shard)
{
	const char *layout = shard_value(shard, LAYOUT_KEY);

	if (!layout) {
		bool needed = shard_value(shard, CHECKSUMS_KEY) || shard_value(shard, VIEWS_KEY) ||
			      shard_value(shard, VIEWS_SUM_KEY);

		return needed ? "it has gmm's checksums or views, but no " LAYOUT_KEY : NULL;
	}
	if (!layout_matches(shard, layout))
		return "its names, dtypes or shapes do not match its " LAYOUT_KEY;
	if (!views_sum_matches(shard))
		return "its " VIEWS_SUM_KEY " is missing or does not match " VIEWS_KEY;
	if (!shard_value(shard, CHECKSUMS_KEY) && has_misspelt_key(shard, CHECKSUMS_KEY))
		return "the name of its " CHECKSUMS_KEY " is misspelt";
	return NULL;
}

/* The checksums are for other data. What is said of ties is checked before it is believed. */
static int read_rewritten(struct shard *shard)
{
	int ret = shard_parse_value(shard, COPIES_KEY, &shard->copies);

	shard->flags |= GMM_ENTRY_REWRITTEN;
	if (ret && ret != -EBADMSG)
		return ret;
	return views_sum_matches(shard) ? views_recover(shard) : 0;
}

int extras_read(struct shard *shard)
{
	const json_t *sums = json_object_get(shard->metadata, CHECKSUMS_KEY);
	int ret;

	/* A newer format can still be listed. */
	if (shard_check_format(shard))
		return 0;
	if (!shard->has_header_sum) {
		if (shard_value(shard, HEADER_SUM_KEY))
			return read_rewritten(shard);
		shard->mismatch = find_mismatch(shard);
	}
	if (shard->mismatch) {
		/* It fails verification, so callers must not take it for a file that has none. */
		shard->flags |= GMM_ENTRY_CHECKSUMS;
		return read_rewritten(shard);
	}
	ret = sums ? read_sums(shard, sums) : 0;
	if (!ret)
		ret = shard_parse_value(shard, COPIES_KEY, &shard->copies);
	return ret ? ret : views_read(shard);
}
