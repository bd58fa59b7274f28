// SPDX-License-Identifier: MIT
/* Loads into new storage. */
#include <string.h>

#include "load/request.h"
#include "alloc/alloc.h"
#include "tensor/owned_list.h"
#include "tensor/tensor.h"

struct loaded_list {
	struct owned_list owned;
	char **names;
	size_t count;
	struct gmm_tensor tensors[];
};

/* One storage to allocate. */
struct load_alloc {
	uint64_t bytes;
	gmm_id id;
	size_t next; /* the index of the previous one in its bucket, plus 1 */
};

struct load_state {
	struct gmm *gmm;
	const struct gmm_checkpoint *checkpoint;
	struct gmm_load_opts opts;
	struct loaded_list *loaded; /* its ids are indices into @allocs until those are allocated */
	size_t count;
	struct read_target *targets;
	struct load_alloc *allocs; /* one for each target */
	size_t *buckets; /* a hash table: the index of the last allocation in each, plus 1 */
};

static bool loaded_free_storage(struct owned_list *owned)
{
	struct loaded_list *loaded = container_of(owned, struct loaded_list, owned);

	for (size_t i = 0; i < loaded->count; i++)
		if (loaded->tensors[i].id)
			gmm_free(owned->gmm, loaded->tensors[i].id);
	return true;
}

static void loaded_destroy(struct owned_list *owned)
{
	struct loaded_list *loaded = container_of(owned, struct loaded_list, owned);

	for (size_t i = 0; i < loaded->count; i++)
		free(loaded->names[i]);
	free(loaded->names);
	free(loaded);
}

static const struct owned_list_ops loaded_ops = { loaded_free_storage, loaded_destroy };

static struct loaded_list *loaded_alloc(struct gmm *gmm, size_t count)
{
	char **names = new_array(count, sizeof(*names));
	struct loaded_list *loaded =
		names ? calloc(1, sizeof(*loaded) + count * sizeof(struct gmm_tensor)) : NULL;

	if (!loaded) {
		free(names);
		return NULL;
	}
	loaded->owned = (struct owned_list){ { count, loaded->tensors, (const char *const *)names },
					     gmm,
					     &loaded_ops };
	loaded->names = names;
	loaded->count = count;
	return loaded;
}

static size_t *bucket_for(const struct load_state *l, const struct load_request *request)
{
	const uint64_t key[] = { request->source->index, request->slice.period,
				 request->slice.start, request->slice.size };

	return &l->buckets[(l->opts.parts ? checksum(key, sizeof(key)) : key[0]) %
			   l->loaded->count];
}

/* Requests for the same bytes share one allocation. */
static size_t alloc_for(struct load_state *l, const struct load_request *request, uint32_t dtype)
{
	size_t *latest = bucket_for(l, request);
	uint64_t bytes = slice_bytes_before(&request->slice, request->source->size);

	for (size_t at = *latest; at; at = l->allocs[at - 1].next)
		if (l->targets[at - 1].entry == request->source &&
		    same_slice(&l->targets[at - 1].slice, &request->slice))
			return at - 1;

	if (dtype != request->source->dtype)
		bytes = bytes / (gmm_dtype_bits(request->source->dtype) / 8) *
			(gmm_dtype_bits(dtype) / 8);
	l->targets[l->count] =
		(struct read_target){ request->source, request->slice, .dtype = dtype,
				      .on_gpu = l->opts.place == GMM_DEVICE &&
						l->gmm->device->is_gpu };
	l->allocs[l->count] = (struct load_alloc){ bytes, .next = *latest };
	*latest = l->count + 1;
	return l->count++;
}

static int plan(struct load_state *l)
{
	for (size_t i = 0; i < l->loaded->count; i++) {
		struct gmm_tensor *tensor = &l->loaded->tensors[i];
		struct load_request request;
		int ret = load_request_init(l->checkpoint, &l->opts, i, NULL, &request);

		if (ret)
			return ret;
		l->loaded->names[i] = strdup(request.entry->name);
		if (!l->loaded->names[i])
			return no_memory();
		*tensor = load_request_layout(&request, request.dtype);
		tensor->id = alloc_for(l, &request, tensor->dtype);
	}
	return 0;
}

static void reserve_pool(const struct load_state *l)
{
	uint64_t bytes[POOL_ZONES] = {};

	for (size_t i = 0; i < l->count; i++)
		bytes[zone_for(pool_rounded(l->allocs[i].bytes))] +=
			pool_rounded(l->allocs[i].bytes);
	alloc_expect(l->gmm, l->opts.place, bytes);
}

/* No other thread has the ids yet, so the memory needs no hold. */
static int allocate(struct load_state *l)
{
	int ret = 0;

	if (!l->opts.arena)
		reserve_pool(l);
	for (size_t i = 0; i < l->count && !ret; i++) {
		const struct entry *entry = l->targets[i].entry;
		/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): each target has one */
		const struct gmm_alloc_opts opts = { .label = entry->name,
						     .origin = entry->shard->source->name,
						     .place = l->opts.place,
						     .arena = l->opts.arena };

		ret = alloc_storage(l->gmm, l->allocs[i].bytes, &opts, &l->allocs[i].id);
		if (!ret)
			ret = gmm_address(l->gmm, l->allocs[i].id, (void **)&l->targets[i].dst);
	}
	return ret;
}

static int load(struct load_state *l)
{
	size_t count = load_request_count(l->checkpoint, &l->opts);
	bool wrote;
	int ret;

	l->loaded = loaded_alloc(l->gmm, count);
	l->targets = new_array(count, sizeof(*l->targets));
	l->allocs = new_array(count, sizeof(*l->allocs));
	l->buckets = new_array(count, sizeof(*l->buckets));
	ret = l->loaded && l->targets && l->allocs && l->buckets ? plan(l) : no_memory();
	if (!ret)
		ret = allocate(l);
	if (ret)
		return fail_in(ret, "%s", l->checkpoint->path);

	for (size_t i = 0; i < count; i++)
		l->loaded->tensors[i].id = l->allocs[l->loaded->tensors[i].id].id;
	return load_read_targets(l->gmm, l->targets, l->count, &l->opts, &wrote);
}

int gmm_checkpoint_load(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			const struct gmm_load_opts *opts, struct gmm_list **out)
{
	struct load_state l = { gmm, checkpoint };
	int ret = out ? load_begin(gmm, checkpoint, opts, &l.opts) : fail_null();

	if (!ret)
		ret = load(&l);
	if (!ret)
		*out = owned_list_publish(&l.loaded->owned);
	for (size_t i = 0; ret && i < l.count && l.allocs[i].id; i++)
		gmm_free(gmm, l.allocs[i].id);
	if (ret && l.loaded)
		loaded_destroy(&l.loaded->owned);
	free(l.targets);
	free(l.allocs);
	free(l.buckets);
	return ret;
}

int gmm_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *opts,
	     struct gmm_list **out)
{
	struct gmm_checkpoint *checkpoint;
	int ret = path && out ? context_check(gmm) : fail_null();

	if (!ret)
		ret = gmm_checkpoint_open(path, &checkpoint);
	if (ret)
		return ret;
	ret = gmm_checkpoint_load(gmm, checkpoint, opts, out);
	gmm_checkpoint_close(checkpoint);
	return ret;
}
