// SPDX-License-Identifier: MIT
/* Which of a checkpoint's entries count towards its size. */
#include "cli.h"

bool counts_as_data(const struct gmm_checkpoint *checkpoint, const struct gmm_entry *entry)
{
	size_t index;

	return !entry->view_of || gmm_checkpoint_find(checkpoint, entry->view_of, &index);
}
