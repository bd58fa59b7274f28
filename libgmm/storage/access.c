// SPDX-License-Identifier: MIT
/* The public calls that query a storage or record a write to it. */
#include "core/opts.h"
#include "storage/id.h"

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
	/* A framework cannot know that what it has adopted is in read-only storage. */
	ret = s->adopt_flags & GMM_ADOPT_READONLY ? storage_check_writable(s) : 0;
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
	info.guarantee = s->backing->guarantee(s);
	storage_put(s);
	return info_write(theirs, &info);
}
