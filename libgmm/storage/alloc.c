// SPDX-License-Identifier: MIT
/* Owned storage. */
#include "core/opts.h"
#include "storage/id.h"
#include "storage/pool.h"
#include "storage/stream.h"

/*
 * Memory that finished work still holds is better than new memory, and new is
 * better than waiting.
 */
static int find_block(struct gmm *gmm, struct pool *pool, size_t size, struct block **out)
{
	int ret;

	if (!pool_alloc(pool, size, false, out))
		return 0;
	streams_poll(gmm);
	ret = pool_alloc(pool, size, true, out);
	if (ret != -ENOMEM)
		return ret;
	streams_wait_for(gmm, NULL);
	return pool_alloc(pool, size, true, out);
}

int storage_alloc(struct gmm *gmm, size_t size, enum gmm_place place, const char *label,
		  const char *origin, gmm_id *out)
{
	struct block *block;
	struct notes notes;
	struct storage *s;
	gmm_id id;
	int ret;

	ret = notes_init(&notes, label, origin);
	if (ret)
		return ret;
	ret = id_take(&s);
	if (ret)
		goto err_notes;
	ret = find_block(gmm, gmm->pools[place], size, &block);
	if (ret)
		goto err_slot;

	s->addr = block->addr;
	s->size = size;
	s->place = place;
	s->adopt_flags = 0;
	s->block = block;
	s->region = NULL;
	s->parent = NULL;
	s->on_parent.storage = NULL;
	store_relaxed(&s->version, 0);
	store_release(&s->handle, 0);
	id = storage_publish(gmm, s, &notes);
	store_release(&block->owner, id);
	notes_release(&notes);
	*out = id;
	return 0;

err_slot:
	id_return(s);
err_notes:
	notes_release(&notes);
	return fail_in(ret, "cannot allocate %zu bytes of %s memory%s%s", size,
		       place == GMM_HOST ? "host" : "device", label ? " for " : "",
		       label ? label : "");
}

int gmm_alloc(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *theirs, gmm_id *out)
{
	struct gmm_alloc_opts opts = {};
	int ret = context_check(gmm);

	if (!ret)
		ret = opts_read(&opts, theirs);
	if (!ret)
		ret = check_flags(opts.flags, 0);
	if (!ret)
		ret = check_place(opts.place);
	if (ret)
		return ret;
	if (!out)
		return fail_null();
	return storage_alloc(gmm, size, opts.place, opts.label, opts.origin, out);
}
