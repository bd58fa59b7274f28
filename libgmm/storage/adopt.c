// SPDX-License-Identifier: MIT
/* Adopted storage. */
#include <sys/uio.h>
#include <unistd.h>

#include "core/opts.h"
#include "storage/id.h"
#include "storage/pool.h"
#include "storage/region.h"
#include "storage/tracer.h"

static gmm_id publish(struct gmm *gmm, struct storage *s, const struct region_key *key,
		      struct storage *parent, struct notes *notes)
{
	s->addr = (char *)(uintptr_t)key->start;
	s->size = key->end - key->start;
	if (parent)
		s->place = parent->place;
	else
		s->place = key->flags & ADOPT_ON_DEVICE ? GMM_DEVICE : GMM_HOST;
	s->adopt_flags = key->flags;
	s->block = NULL;
	s->parent = parent;
	s->on_parent.storage = NULL;
	return storage_publish(gmm, s, notes);
}

static void parent_died(struct observer *observer, struct storage *parent)
{
	storage_kill_locked(container_of(observer, struct storage, on_parent), FATE_ORPHANED);
}

static const struct observer_ops child_ops = { .notify = parent_died };

static int adopt_inside(struct gmm *gmm, gmm_id owner, const struct region_key *key,
			struct notes *notes, gmm_id *out)
{
	struct storage *parent, *s;
	int ret;

	if (storage_get(gmm, owner, &parent))
		return fail(-EINVAL, "it overlaps gmm's own memory, and starts in no live storage");
	if (key->end - (uintptr_t)parent->addr > parent->size)
		ret = fail(-EINVAL, "it reaches past the end of %s", name_of(gmm, owner));
	else
		ret = id_take(&s);

	if (!ret) {
		s->region = NULL;
		s->parent_id = owner;
		s->on_parent.ops = &child_ops;
		store_release(&s->handle, load_acquire(&parent->handle));

		pthread_mutex_lock(&gmm->observer_lock);
		*out = publish(gmm, s, key, parent, notes);
		if (!storage_observe(parent, owner, &s->on_parent))
			parent_died(&s->on_parent, parent);
		pthread_mutex_unlock(&gmm->observer_lock);
	}
	storage_put(parent);
	return ret;
}

/* Such as a GPU's address space that has no memory behind it. */
static bool is_unreadable(const void *addr)
{
	struct iovec to = { &(char){ 0 }, 1 }, from = { (void *)addr, 1 };

	return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

/* Completes the key if it is the GPU's memory. */
static int locate(struct device *device, struct region_key *key, bool trusted)
{
	const void *addr = (void *)(uintptr_t)key->start;
	int ret;

	if (!device_is_gpu(device))
		return 0;
	ret = device->ops->identify(device, addr, key->end - key->start, &key->identity);
	if (!ret)
		key->flags |= ADOPT_ON_DEVICE | (trusted ? GMM_ADOPT_TRUSTED : 0);
	if (ret != -ENOENT)
		return ret;
	if (is_unreadable(addr))
		return fail(-EFAULT, "it is not mapped, either for the CPU to read or on %s",
			    device->name);
	return 0;
}

static noinline int adopt_uncached(struct gmm *gmm, struct region_key *key, bool trusted,
				   struct notes *notes, gmm_id *out)
{
	const void *addr = (void *)(uintptr_t)key->start;
	size_t size = key->end - key->start;
	struct storage *s;
	gmm_id owner;
	int ret;

	if (pool_find(gmm->pools[GMM_HOST], addr, size, &owner) ||
	    pool_find(gmm->pools[GMM_DEVICE], addr, size, &owner)) {
		ret = adopt_inside(gmm, owner, key, notes, out);
	} else {
		ret = locate(gmm->device, key, trusted);
		if (!ret)
			ret = region_attach(gmm->regions, key, notes->label, &s);
		if (!ret)
			*out = publish(gmm, s, key, NULL, notes);
	}
	return ret ? fail_in(ret, "cannot adopt %zu bytes at %p", size, addr) : 0;
}

static int read_opts(struct gmm_adopt_opts *opts, const struct gmm_adopt_opts *theirs,
		     struct notes *notes)
{
	int ret = opts_read(opts, theirs);

	if (!ret)
		ret = check_flags(opts->flags,
				  GMM_ADOPT_READONLY | GMM_ADOPT_STRICT | GMM_ADOPT_TRUSTED);
	if (!ret)
		ret = check_flags(opts->reserved, 0);
	return ret ? ret : notes_init(notes, opts->label, opts->origin);
}

int gmm_adopt(struct gmm *gmm, void *addr, size_t size, const struct gmm_adopt_opts *theirs,
	      gmm_id *out)
{
	struct region_key key = { (uintptr_t)addr, (uintptr_t)addr + size };
	struct notes notes = {};
	int ret = context_check(gmm);
	bool trusted = false;
	gmm_id id;

	if (ret)
		return ret;
	if (!out)
		return fail_null();
	if (!size)
		return fail(-EINVAL, "cannot adopt 0 bytes");
	if (key.end < key.start || key.end > UINT64_MAX - gmm->regions->page)
		return fail(-EFAULT, "cannot adopt %zu bytes at %p: they wrap around", size, addr);
	if (theirs) {
		struct gmm_adopt_opts opts = {};

		ret = read_opts(&opts, theirs, &notes);
		if (ret)
			return ret;
		key.flags = opts.flags & ~GMM_ADOPT_TRUSTED;
		trusted = opts.flags & GMM_ADOPT_TRUSTED;
	}

	/* A region that is still valid cannot have become the pool's memory. */
	id = cache_revive(gmm, &key, &notes);
	if (likely(id))
		*out = id;
	else
		ret = adopt_uncached(gmm, &key, trusted, &notes, out);
	notes_release(&notes);
	if (tracing() && !ret)
		tracer_born(*out);
	return ret;
}
