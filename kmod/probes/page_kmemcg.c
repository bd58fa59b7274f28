// SPDX-License-Identifier: GPL-2.0
/* Is a page that is charged to a cgroup marked where its map count would be? */
#include <linux/mm.h>

static __maybe_unused bool probe(struct page *page)
{
	return PageKmemcg(page);
}
