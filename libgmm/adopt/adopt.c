// SPDX-License-Identifier: MIT
/* gmm_adopt(), which gives an id to memory that the application has allocated. */
#include <sys/uio.h>
#include <unistd.h>

#include "core/opts.h"
#include "storage/subrange.h"
#include "adopt/region.h"
#include "context/hooks.h"

static gmm_id publish(struct gmm *gmm, struct storage *s, const struct adopt_key *key,
		      struct storage_labels *labels)
{
	s->addr = (char *)(uintptr_t)key->start;
	s->size = key->end - key->start;
	s->place = key->flags & ADOPT_ON_DEVICE ? GMM_DEVICE : GMM_HOST;
	s->adopt_flags = key->flags;
	s->backing = &region_backing_ops;
	s->block = NULL;
	s->parent = NULL;
	return storage_publish(gmm, s, labels);
}

/* True, for example, of a GPU's reserved addresses that have no memory. */
static bool is_unreadable(const void *addr)
{
	struct iovec to = { &(char){ 0 }, 1 }, from = { (void *)addr, 1 };

	return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

/* Completes the key if the range is in the GPU's memory. */
static int identify_device_memory(struct device *device, struct adopt_key *key, bool trusted)
{
	const void *addr = (void *)(uintptr_t)key->start;
	int ret;

	if (key->flags & ADOPT_ON_PEER)
		key->flags |= ADOPT_ON_DEVICE | GMM_ADOPT_TRUSTED;
	if (!device->is_gpu || (key->flags & ADOPT_ON_PEER))
		return 0;
	ret = device->memory->identify(device, addr, key->end - key->start, &key->identity);
	if (!ret)
		key->flags |= ADOPT_ON_DEVICE | (trusted ? GMM_ADOPT_TRUSTED : 0);
	if (ret != -ENOENT)
		return ret;
	if (is_unreadable(addr))
		return fail(-EFAULT, "it is not mapped, either for the CPU to read or on %s",
			    device->name);
	return 0;
}

static noinline int adopt_uncached(struct gmm *gmm, struct adopt_key *key, bool trusted,
				   struct storage_labels *labels, gmm_id *out)
{
	const void *addr = (void *)(uintptr_t)key->start;
	size_t size = key->end - key->start;
	int ret = subrange_adopt(gmm, key, labels, out);
	struct storage *s;

	if (ret > 0) {
		ret = identify_device_memory(gmm->device, key, trusted);
		if (!ret)
			ret = region_attach(gmm->regions, key, labels->label, &s);
		if (!ret)
			*out = publish(gmm, s, key, labels);
	}
	return ret ? fail_in(ret, "cannot adopt %zu bytes at %p", size, addr) : 0;
}

int adopt_for_copy(struct gmm *gmm, struct storage *theirs, bool on_peer, gmm_id *out)
{
	struct adopt_key key = { (uintptr_t)theirs->addr, (uintptr_t)theirs->addr + theirs->size,
				 (theirs->adopt_flags & GMM_ADOPT_READONLY) |
					 (on_peer ? ADOPT_ON_PEER : 0) };
	struct storage_labels labels = {};
	int ret = adopt_uncached(gmm, &key, true, &labels, out);

	storage_labels_release(&labels);
	if (!ret)
		call_trace_hook(storage_created, *out);
	return ret;
}

static int read_opts(struct gmm_adopt_opts *opts, const struct gmm_adopt_opts *theirs,
		     struct storage_labels *labels)
{
	int ret = opts_read(opts, theirs);

	if (!ret)
		ret = check_flags(opts->flags,
				  GMM_ADOPT_READONLY | GMM_ADOPT_STRICT | GMM_ADOPT_TRUSTED);
	if (!ret)
		ret = check_flags(opts->reserved, 0);
	return ret ? ret : storage_labels_init(labels, opts->label, opts->origin);
}

int gmm_adopt(struct gmm *gmm, void *addr, size_t size, const struct gmm_adopt_opts *theirs,
	      gmm_id *out)
{
	struct adopt_key key = { (uintptr_t)addr, (uintptr_t)addr + size };
	struct storage_labels labels = {};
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

		ret = read_opts(&opts, theirs, &labels);
		if (ret)
			return ret;
		key.flags = opts.flags & ~GMM_ADOPT_TRUSTED;
		trusted = opts.flags & GMM_ADOPT_TRUSTED;
	}

	/* A region that is still valid cannot have become a pool's memory. */
	id = regcache_reuse(gmm, &key, &labels);
	if (likely(id))
		*out = id;
	else
		ret = adopt_uncached(gmm, &key, trusted, &labels, out);
	storage_labels_release(&labels);
	if (!ret)
		call_trace_hook(storage_created, *out);
	return ret;
}
