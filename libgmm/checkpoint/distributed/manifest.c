// SPDX-License-Identifier: MIT
#include "checkpoint/distributed/distributed.h"

int distributed_expand(struct shard *shard)
{
	return 0;
}
