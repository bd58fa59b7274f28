// SPDX-License-Identifier: GPL-2.0
/* Does get_user_pages_remote() take an array of VMAs? */
#include <linux/mm.h>

static __maybe_unused long probe(struct vm_area_struct **vmas)
{
	return get_user_pages_remote(NULL, 0, 0, 0, NULL, vmas, NULL);
}
