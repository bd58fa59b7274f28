// SPDX-License-Identifier: MIT
/*
 * Reads gmm's keys in the metadata, as far as they can be trusted. A header whose checksum matches
 * is as gmm wrote it. One that should have a checksum and has none was rewritten by another tool.
 * Release 1.0 wrote no header checksum, so in its files a contradiction is either a rewrite or
 * damage.
 */
#include "checkpoint/safetensors/parse.h"

static bool layout_matches(const struct shard *shard, const char *recorded)
{
	char text[SUM_DIGITS + 1] = "";
	uint64_t digest = 0;

	for (size_t i = 0; i < shard->entries.count; i++) {
		const struct entry *entry = &shard->entries.at[i];

		if (entry->size)
			digest = safetensors_layout_add(digest, entry->name, entry->dtype,
							entry->ndim, entry->shape);
	}
	checksum_print(text, digest);
	return !strcmp(text, recorded);
}

static int read_sums(struct shard *shard, const struct metadata_pair *sums)
{
	size_t at = 0;

	for (size_t i = 0; i < shard->entries.count; i++)
		at += div_up(shard->entries.at[i].size, CHUNK_SIZE) * SUM_DIGITS;
	if (at != sums->length)
		return fail(-EBADMSG,
			    "its " CHECKSUMS_KEY " has %zu digits, and its data needs %zu",
			    sums->length, at);

	at = 0;
	for (size_t i = 0; i < shard->entries.count; i++) {
		shard->entries.at[i].sums = sums->value + at;
		at += div_up(shard->entries.at[i].size, CHUNK_SIZE) * SUM_DIGITS;
	}
	shard->flags |= GMM_ENTRY_CHECKSUMS;
	return 0;
}

/* Also checked in a file without views, since damage to the name of their key hides them. */
static bool views_sum_matches(const struct shard *shard)
{
	const struct metadata_pair *views = metadata_find(&shard->metadata, VIEWS_KEY);
	const char *recorded = shard_value(shard, VIEWS_SUM_KEY);
	char text[SUM_DIGITS + 1] = "";

	checksum_print(text, views ? checksum(views->value, views->length) : checksum("", 0));
	return recorded && !strcmp(text, recorded);
}

/* Returns whether some key differs from @wanted in exactly one byte. */
static bool has_misspelt_key(const struct shard *shard, const char *wanted)
{
	for (size_t k = 0; k < shard->metadata.pairs.count; k++) {
		const char *key = shard->metadata.pairs.at[k].key;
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

/* Checks what it can of a header without a checksum. Returns the problem, or NULL. */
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

static int read_copies(struct shard *shard)
{
	struct header_text *text = shard->format_data;

	return safetensors_parse_value(shard, COPIES_KEY, true, &text->copies, &shard->copies);
}

/* The checksums describe other data. Ties and views are used only where they still hold. */
static int read_rewritten(struct shard *shard)
{
	int ret = read_copies(shard);

	shard->flags |= GMM_ENTRY_REWRITTEN;
	if (ret && ret != -EBADMSG)
		return ret;
	return views_sum_matches(shard) ? safetensors_read_views(shard, true) : 0;
}

int safetensors_read_gmm_keys(struct shard *shard)
{
	const struct metadata_pair *sums = metadata_find(&shard->metadata, CHECKSUMS_KEY);
	int ret;

	/* A newer format can still be listed. */
	if (shard_check_version(shard))
		return 0;
	if (!shard->has_header_sum) {
		if (shard_value(shard, HEADER_SUM_KEY))
			return read_rewritten(shard);
		shard->mismatch = find_mismatch(shard);
	}
	if (shard->mismatch) {
		/* It fails verification, so it must not pass for a file without checksums. */
		shard->flags |= GMM_ENTRY_CHECKSUMS;
		return read_rewritten(shard);
	}
	ret = sums ? read_sums(shard, sums) : 0;
	if (!ret)
		ret = read_copies(shard);
	return ret ? ret : safetensors_read_views(shard, false);
}
