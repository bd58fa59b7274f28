// SPDX-License-Identifier: MIT
/*
 * Refuses shards of different saves. The last shard of a save lists the header checksums of the
 * others, and each of those covers the checksums of that shard's data. The check does not depend on
 * the index or on file names, which other tools rewrite. It skips a shard that another tool has
 * rewritten.
 */
#include <string.h>

#include "checkpoint/checkpoint.h"

static int by_digits(const void *a, const void *b)
{
	return memcmp(a, b, SUM_DIGITS);
}

static int fail_mixed(const struct shard *a, const struct shard *b)
{
	return fail(-EBADMSG,
		    "its shards \"%.200s\" and \"%.200s\" are from different saves, as after an "
		    "interrupted copy; download or copy all of them again",
		    basename(a->source->name), basename(b->source->name));
}

static bool is_member(const struct shard *shard)
{
	return shard->has_header_sum && shard_value(shard, SHARD_COUNT_KEY);
}

/* An index may combine several complete saves, so the lists of all of them count. */
static int check_listed(struct shard *first, struct shard *end)
{
	const struct shard *last_shard = NULL;
	VEC(char) listed = {};
	int ret = 0;

	for (const struct shard *shard = first; shard < end && !ret; shard++) {
		const char *sums = shard_value(shard, SHARD_SUMS_KEY);
		size_t size = sums ? align_down(strlen(sums), SUM_DIGITS) : 0;

		if (!size)
			continue;
		last_shard = shard;
		ret = vec_reserve(&listed, listed.count + size);
		if (!ret) {
			memcpy(listed.at + listed.count, sums, size);
			listed.count += size;
		}
	}
	if (last_shard && !ret)
		qsort(listed.at, listed.count / SUM_DIGITS, SUM_DIGITS, by_digits);

	for (struct shard *shard = first; last_shard && shard < end && !ret; shard++) {
		char sum[SUM_DIGITS];

		if (!is_member(shard))
			continue;
		checksum_print(sum, shard->header_sum);
		shard->in_set =
			shard_value(shard, SHARD_SUMS_KEY) ||
			bsearch(sum, listed.at, listed.count / SUM_DIGITS, SUM_DIGITS, by_digits);
		if (!shard->in_set)
			ret = fail_mixed(shard, last_shard);
	}
	free(listed.at);
	return ret;
}

/*
 * Another file of gmm's, such as a shard from release 1.0, may be added to a save, but may not
 * replace one of its shards.
 */
static int check_none_replaced(const struct shard *first, const struct shard *end)
{
	const struct shard *member = NULL, *outsider = NULL;
	size_t others = 0;

	for (const struct shard *shard = first; shard < end; shard++) {
		if (is_member(shard))
			member = shard;
		if (shard_value(shard, FORMAT_KEY) && !shard_value(shard, SHARD_COUNT_KEY))
			outsider = shard;
		else
			others++;
	}
	if (member && outsider && others < strtoull(shard_value(member, SHARD_COUNT_KEY), NULL, 10))
		return fail_mixed(outsider, member);
	return 0;
}

int checkpoint_check_same_save(struct gmm_checkpoint *checkpoint)
{
	struct shard *first = checkpoint->shards, *end = first + checkpoint->nr_shards;

	return check_listed(first, end) ?: check_none_replaced(first, end);
}
