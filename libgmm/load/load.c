// SPDX-License-Identifier: MIT
/* Loads into new storage. */
#include <string.h>

#include "alloc/alloc.h"
#include "load/load.h"
#include "load/map.h"
#include "pool/arena.h"
#include "tensor/owned_list.h"
#include "tensor/tensor.h"

struct loaded_list {
	struct owned_list owned;
	char **names;
	size_t count;
	struct gmm_tensor tensors[];
};

/* One storage to create. */
struct load_alloc {
	uint64_t start, end; /* the bytes that it has of the target, in the target's dtype */
	gmm_id id;
	size_t next; /* the index of the previous one in its bucket, plus 1 */
};

/* The part of a shard that the mapped targets need. */
struct load_shard {
	uint64_t start, end;
	struct mapping *mapping;
};

struct load_state {
	struct gmm *gmm;
	const struct gmm_checkpoint *checkpoint;
	const struct gmm_load_opts *opts;
	struct loaded_list *loaded; /* its ids are indices into @allocs until those are created */
	size_t count;
	struct read_target *targets;
	struct load_alloc *allocs; /* one for each target */
	size_t *buckets; /* a hash table: the index of the last allocation in each, plus 1 */
	struct load_shard *shards; /* only for GMM_LOAD_MAP */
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

static size_t *bucket_for(const struct load_state *l, const struct read_target *target)
{
	const uint64_t key[] = { target->entry->index, target->slice.period, target->slice.start,
				 target->slice.size };

	return &l->buckets[(l->opts->parts ? checksum(key, sizeof(key)) : key[0]) %
			   l->loaded->count];
}

/* Equal targets share one storage, which covers each one's bytes from @start to @end. */
static size_t alloc_for(struct load_state *l, const struct read_target *target, uint64_t start,
			uint64_t end)
{
	size_t *latest = bucket_for(l, target);

	for (size_t at = *latest; at; at = l->allocs[at - 1].next) {
		const struct read_target *other = &l->targets[at - 1];
		struct load_alloc *alloc = &l->allocs[at - 1];

		if (other->entry == target->entry && same_slice(&other->slice, &target->slice) &&
		    other->dtype == target->dtype && other->mapped == target->mapped) {
			alloc->start = min_u64(alloc->start, start);
			alloc->end = max_u64(alloc->end, end);
			return at - 1;
		}
	}
	l->targets[l->count] = *target;
	l->allocs[l->count] = (struct load_alloc){ start, end, .next = *latest };
	*latest = l->count + 1;
	return l->count++;
}

static struct load_shard *shard_of(const struct load_state *l, const struct entry *entry)
{
	return &l->shards[entry->shard - l->checkpoint->shards];
}

/* Verification reads whole chunks, so the mapping includes those at both ends. */
static void extend_shard(struct load_state *l, const struct entry *entry, uint64_t start,
			 uint64_t end)
{
	struct load_shard *shard = shard_of(l, entry);

	start = entry->offset + align_down(start, CHUNK_SIZE);
	end = entry->offset + min_u64(align_up(end, CHUNK_SIZE), entry->size);
	shard->start = shard->end ? min_u64(shard->start, start) : start;
	shard->end = max_u64(shard->end, end);
}

static void plan_request(struct load_state *l, const struct load_request *request,
			 struct gmm_tensor *tensor)
{
	struct read_target target = {
		request->source,
		request->slice,
		.dtype = request->dtype,
		.on_gpu = l->opts->place == GMM_DEVICE && l->gmm->device->is_gpu,
	};
	uint64_t start, end;

	target.mapped = l->shards && map_layout(request, tensor, &start, &end);
	if (target.mapped) {
		target.slice = slice_whole(target.entry);
		extend_shard(l, target.entry, start, end);
	} else {
		*tensor = load_request_layout(request, request->dtype);
		start = 0;
		end = load_request_bytes(request);
		/* An unlisted base may hold a whole model, of which a caller wants one tensor. */
		if (request->partial && target.entry->unlisted && !tensor_extent(tensor, &end)) {
			start = tensor->offset;
			end += start;
		}
	}
	tensor->id = alloc_for(l, &target, start, end);
}

static int plan(struct load_state *l)
{
	for (size_t i = 0; i < l->loaded->count; i++) {
		struct load_request request;
		int ret = load_request_init(l->checkpoint, l->opts, i, NULL, &request);

		if (ret)
			return ret;
		l->loaded->names[i] = strdup(request.entry->name);
		if (!l->loaded->names[i])
			return no_memory();
		plan_request(l, &request, &l->loaded->tensors[i]);
	}
	return 0;
}

static void reserve_pool(const struct load_state *l)
{
	uint64_t bytes[POOL_ZONES] = {};
	bool any = false;

	for (size_t i = 0; i < l->count; i++) {
		uint64_t size = pool_rounded(l->allocs[i].end - l->allocs[i].start);

		if (!l->targets[i].mapped)
			bytes[zone_for(size)] += size;
		any |= !l->targets[i].mapped;
	}
	if (any)
		alloc_expect(l->gmm, l->opts->place, bytes);
}

/* No other thread has the id yet, so the memory needs no hold. */
static int allocate(struct load_state *l, struct read_target *target, struct load_alloc *alloc)
{
	/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): each target has an entry */
	const struct gmm_alloc_opts opts = { .label = target->entry->name,
					     .origin = target->entry->shard->source->name,
					     .place = l->opts->place,
					     .arena = l->opts->arena };
	const uint32_t from = gmm_dtype_bits(target->entry->dtype),
		       to = gmm_dtype_bits(target->dtype);

	if (target->entry->unlisted && target->slice.size == target->entry->size) {
		target->slice.start = alloc->start * from / to;
		target->slice.size = (alloc->end - alloc->start) * from / to;
	}
	return alloc_storage(l->gmm, alloc->end - alloc->start, &opts, &alloc->id) ?:
		       gmm_address(l->gmm, alloc->id, (void **)&target->dst);
}

static int map(struct load_state *l, struct read_target *target, struct load_alloc *alloc)
{
	const struct entry *entry = target->entry;
	struct load_shard *shard = shard_of(l, entry);
	struct source *source = entry->shard->source;

	if (!shard->mapping) {
		int ret = source->ops->check_unchanged(source) ?:
				  map_open(source, shard->start, shard->end, &shard->mapping);

		if (ret)
			return ret;
	}
	target->dst = map_address(shard->mapping, entry);
	target->slice = (struct byte_slice){ entry->size, alloc->start, alloc->end - alloc->start };
	return map_create_storage(l->gmm, shard->mapping, entry, alloc->start, alloc->end,
				  &alloc->id);
}

static int create_storages(struct load_state *l)
{
	int ret = 0;

	if (!l->opts->arena)
		reserve_pool(l);
	for (size_t i = 0; i < l->count && !ret; i++)
		ret = (l->targets[i].mapped ? map : allocate)(l, &l->targets[i], &l->allocs[i]);
	for (size_t i = 0; i < l->loaded->count && !ret; i++) {
		struct gmm_tensor *tensor = &l->loaded->tensors[i];

		tensor->offset -= l->allocs[tensor->id].start;
		tensor->id = l->allocs[tensor->id].id;
	}
	return ret;
}

/*
 * Leaves out the mapped targets that have nothing to verify or to read. Returns how many are left.
 */
static size_t targets_to_read(struct load_state *l, bool prefault)
{
	const bool verify = !(l->opts->flags & GMM_LOAD_NO_VERIFY);
	bool cold = false;
	size_t count = 0;

	for (size_t i = 0; i < l->count; i++) {
		const struct read_target *t = &l->targets[i];
		const bool needed = !t->mapped || (verify && t->entry->sums);

		/*
		 * Each probe of cold data reads small pages, which keep a huge folio from being
		 * read.
		 */
		cold = cold || (!needed && prefault && !map_prefault_warm(t));
		if (needed || cold)
			l->targets[count++] = *t;
	}
	return count;
}

static int load(struct load_state *l, bool prefault)
{
	const size_t count = load_request_count(l->checkpoint, l->opts);
	const bool maps = l->opts->flags & GMM_LOAD_MAP;
	bool wrote;
	int ret;

	l->loaded = loaded_alloc(l->gmm, count);
	l->targets = new_array(count, sizeof(*l->targets));
	l->allocs = new_array(count, sizeof(*l->allocs));
	l->buckets = new_array(count, sizeof(*l->buckets));
	l->shards = maps ? new_array(l->checkpoint->nr_shards, sizeof(*l->shards)) : NULL;
	if (l->loaded && l->targets && l->allocs && l->buckets && (l->shards || !maps))
		ret = plan(l) ?: create_storages(l);
	else
		ret = no_memory();
	if (ret)
		return fail_in(ret, "%s", l->checkpoint->path);
	return load_read_targets(l->gmm, l->targets, targets_to_read(l, prefault), l->opts, &wrote);
}

int load_tensors(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
		 const struct gmm_load_opts *opts, bool prefault, struct gmm_list **out)
{
	struct load_state l = { gmm, checkpoint, opts };
	int ret = arena_begin_use(opts->arena);

	if (ret)
		return ret;
	ret = load(&l, prefault);
	arena_end_use(opts->arena);
	if (!ret)
		*out = owned_list_publish(&l.loaded->owned);
	for (size_t i = 0; ret && i < l.count && l.allocs[i].id; i++)
		gmm_free(gmm, l.allocs[i].id);
	if (ret && l.loaded)
		loaded_destroy(&l.loaded->owned);
	for (size_t i = 0; l.shards && i < checkpoint->nr_shards; i++)
		map_put(l.shards[i].mapping);
	free(l.targets);
	free(l.allocs);
	free(l.buckets);
	free(l.shards);
	return ret;
}

int gmm_checkpoint_load(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			const struct gmm_load_opts *theirs, struct gmm_list **out)
{
	struct gmm_load_opts opts = {};
	int ret = out ? load_begin(gmm, checkpoint, theirs, &opts) : fail_null();

	if (!ret)
		ret = load_check_complete(checkpoint, &opts);
	return ret ? ret : load_tensors(gmm, checkpoint, &opts, false, out);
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
