// SPDX-License-Identifier: MIT
/* Hashes the checksums that a checkpoint stores, which tells saves apart without their data. */
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "checkpoint/checkpoint.h"

int gmm_checkpoint_digest(const struct gmm_checkpoint *checkpoint, uint64_t *out)
{
	uint64_t digest = 0;

	if (!checkpoint || !out)
		return fail_null();
	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		const struct shard *shard = &checkpoint->shards[i];
		const char *sums =
			shard_value(shard, CHECKSUMS_KEY) ?: shard_value(shard, DATA_SUM_KEY);

		if (sums)
			digest = XXH3_64bits_withSeed(sums, strlen(sums), digest);
		for (size_t k = 0; k < shard->crcs.count; k++)
			digest = XXH3_64bits_withSeed(&shard->crcs.at[k].crc, sizeof(uint32_t),
						      digest);
	}
	*out = digest;
	return 0;
}
