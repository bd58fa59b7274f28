// SPDX-License-Identifier: MIT
/* Which of a checkpoint's entries count towards its size. */
#include "cli.h"

bool counts_as_data(const struct gmm_checkpoint *checkpoint, const struct gmm_entry *entry)
{
	struct gmm_entry base = { .size = sizeof(base) };
	size_t index;

	return !entry->view_of || gmm_checkpoint_find(checkpoint, entry->view_of, &index) ||
	       gmm_checkpoint_entry(checkpoint, index, &base);
}
