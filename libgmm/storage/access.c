// SPDX-License-Identifier: MIT
/* The public calls that only look at a storage, or note a write. */
#include "core/opts.h"
#include "storage/subrange.h"
#include "storage/id.h"
#include "pool/pool.h"
#include "adopt/region.h"

int gmm_address(struct gmm *gmm, gmm_id id, void **out)
{
	struct storage *s;
	int ret = out ? storage_get(gmm, id, &s) : fail_null();

	if (ret)
		return ret;
	*out = s->addr;
	storage_put(s);
	return 0;
}

int gmm_touch(struct gmm *gmm, gmm_id id)
{
	struct storage *s;
	int ret = storage_get(gmm, id, &s);

	if (ret)
		return ret;
	ret = storage_check_writable(s);
	if (!ret)
		storage_touch(s);
	storage_put(s);
	return ret;
}

int id_place(struct gmm *gmm, gmm_id id, enum gmm_place *place)
{
	struct storage *s;
	int ret;

	if (id_is_scratch(id)) {
		*place = scratch_place(id);
		return 0;
	}
	ret = storage_get(gmm, id, &s);
	if (ret)
		return ret;
	*place = s->place;
	storage_put(s);
	return 0;
}

int gmm_storage_query(struct gmm *gmm, gmm_id id, struct gmm_storage_info *theirs)
{
	struct gmm_storage_info info = {};
	struct storage *s;
	int ret = storage_get(gmm, id, &s);

	if (ret)
		return ret;
	info.bytes = s->size;
	info.place = s->place;
	info.version = storage_version(s);
	info.guarantee = s->region ? region_guarantee(s->region) : GMM_OWNED;
	storage_put(s);
	return info_write(theirs, &info);
}

/* Is @id alive, and is @addr one of its bytes rather than the padding behind them? */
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

	if (!pools_find(gmm, addr, 1, &found))
		found = subrange_find(gmm, addr) ?: region_find_id(gmm->regions, addr);
	if (!covers(gmm, found, addr, &at))
		return fail(-ENOENT, "no live storage holds address %p", addr);
	*id = found;
	*offset = at;
	return 0;
}
