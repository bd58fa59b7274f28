// SPDX-License-Identifier: MIT
#include "track.h"

int empty_call(struct gmm *gmm, gmm_id id)
{
	return 0;
}
