// SPDX-License-Identifier: MIT
/* Finds the storage at an address. */
#include "adopt/region.h"
#include "storage/subrange.h"

/* Returns whether @id is alive and @addr is in its bytes, not in the padding after them. */
static bool covers(struct gmm *gmm, gmm_id id, const void *addr, uint64_t *offset)
{
	struct storage *s;
	bool inside;

	if (storage_get(gmm, id, &s))
		return false;
	*offset = (uintptr_t)addr - (uintptr_t)s->addr;
	inside = *offset < s->size;
	storage_put(s);
	return inside;
}

int gmm_lookup(struct gmm *gmm, const void *addr, gmm_id *id, uint64_t *offset)
{
	int ret = context_check(gmm);
	gmm_id found;
	uint64_t at;

	if (ret)
		return ret;
	if (!id || !offset)
		return fail_null();

	if (!subrange_find_parent(gmm, addr, 1, &found))
		found = subrange_find(gmm, addr) ?: region_find_id(gmm->regions, addr);
	if (!covers(gmm, found, addr, &at))
		return fail(-ENOENT, "no live storage holds address %p", addr);
	*id = found;
	*offset = at;
	return 0;
}
