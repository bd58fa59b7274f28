// SPDX-License-Identifier: MIT
/* Loads into new storage. */
#include <string.h>

#include "load/request.h"
#include "alloc/alloc.h"
#include "tensor/list.h"
#include "tensor/tensor.h"

struct loaded {
	struct lent lent;
	char **names;
	size_t count;
	struct gmm_tensor tensors[];
};

/* A storage to be made. */
struct home {
	uint64_t bytes;
	gmm_id id;
	size_t next; /* the one before it in its bucket, plus 1 */
};

struct loader {
	struct gmm *gmm;
	const struct gmm_checkpoint *checkpoint;
	struct gmm_load_opts opts;
	struct loaded *loaded; /* whose ids are indices of homes until those are allocated */
	size_t count;
	struct target *targets;
	struct home *homes; /* one for each target */
	size_t *buckets; /* one for each tensor asked for: the last home in it, plus 1 */
};

static bool loaded_free_storage(struct lent *lent)
{
	struct loaded *loaded = container_of(lent, struct loaded, lent);

	for (size_t i = 0; i < loaded->count; i++)
		if (loaded->tensors[i].id)
			gmm_free(lent->gmm, loaded->tensors[i].id);
	return true;
}

static void loaded_destroy(struct lent *lent)
{
	struct loaded *loaded = container_of(lent, struct loaded, lent);

	for (size_t i = 0; i < loaded->count; i++)
		free(loaded->names[i]);
	free(loaded->names);
	free(loaded);
}

static const struct lent_ops loaded_ops = { loaded_free_storage, loaded_destroy };

static struct loaded *loaded_alloc(struct gmm *gmm, size_t count)
{
	char **names = new_array(count, sizeof(*names));
	struct loaded *loaded =
		names ? calloc(1, sizeof(*loaded) + count * sizeof(struct gmm_tensor)) : NULL;

	if (!loaded) {
		free(names);
		return NULL;
	}
	loaded->lent = (struct lent){ { count, loaded->tensors, (const char *const *)names },
				      gmm,
				      &loaded_ops };
	loaded->names = names;
	loaded->count = count;
	return loaded;
}

static size_t *bucket_for(const struct loader *l, const struct wish *wish)
{
	const uint64_t key[] = { wish->source->index, wish->cut.period, wish->cut.start,
				 wish->cut.size };

	return &l->buckets[(l->opts.parts ? checksum(key, sizeof(key)) : key[0]) %
			   l->loaded->count];
}

/* Those who want the same bytes share them. */
static size_t home_for(struct loader *l, const struct wish *wish, uint32_t dtype)
{
	size_t *latest = bucket_for(l, wish);
	uint64_t bytes = cut_before(&wish->cut, entry_bytes(wish->source));

	for (size_t at = *latest; at; at = l->homes[at - 1].next)
		if (l->targets[at - 1].entry == wish->source &&
		    same_cut(&l->targets[at - 1].cut, &wish->cut))
			return at - 1;

	if (dtype != wish->source->dtype)
		bytes = bytes / (gmm_dtype_bits(wish->source->dtype) / 8) *
			(gmm_dtype_bits(dtype) / 8);
	l->targets[l->count] =
		(struct target){ wish->source, wish->cut, .dtype = dtype,
				 .on_gpu = l->opts.place == GMM_DEVICE && l->gmm->device->is_gpu };
	l->homes[l->count] = (struct home){ bytes, .next = *latest };
	*latest = l->count + 1;
	return l->count++;
}

static int plan(struct loader *l)
{
	for (size_t i = 0; i < l->loaded->count; i++) {
		struct gmm_tensor *tensor = &l->loaded->tensors[i];
		struct wish wish;
		int ret = wish_make(l->checkpoint, &l->opts, i, NULL, &wish);

		if (ret)
			return ret;
		l->loaded->names[i] = strdup(wish.entry->name);
		if (!l->loaded->names[i])
			return no_memory();
		*tensor = wish.tensor;
		tensor_retype(tensor, wish.dtype);
		tensor->id = home_for(l, &wish, tensor->dtype);
	}
	return 0;
}

static void expect(const struct loader *l)
{
	uint64_t bytes[POOL_ZONES] = {};

	for (size_t i = 0; i < l->count; i++)
		bytes[zone_for(pool_rounded(l->homes[i].bytes))] += pool_rounded(l->homes[i].bytes);
	gather_blocks(l->gmm, l->opts.place);
	pool_expect(l->gmm->pools[l->opts.place], bytes);
}

/* Nobody else has the ids yet, so the memory needs no hold. */
static int allocate(struct loader *l)
{
	int ret = 0;

	if (!l->opts.arena)
		expect(l);
	for (size_t i = 0; i < l->count && !ret; i++) {
		const struct entry *entry = l->targets[i].entry;
		/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): each target has one */
		const struct gmm_alloc_opts opts = { .label = entry->name,
						     .origin = entry->shard->path,
						     .place = l->opts.place,
						     .arena = l->opts.arena };

		ret = storage_alloc(l->gmm, l->homes[i].bytes, &opts, &l->homes[i].id);
		if (!ret)
			ret = gmm_address(l->gmm, l->homes[i].id, (void **)&l->targets[i].dst);
	}
	return ret;
}

static int load(struct loader *l)
{
	size_t count = wish_count(l->checkpoint, &l->opts);
	bool wrote;
	int ret;

	l->loaded = loaded_alloc(l->gmm, count);
	l->targets = new_array(count, sizeof(*l->targets));
	l->homes = new_array(count, sizeof(*l->homes));
	l->buckets = new_array(count, sizeof(*l->buckets));
	ret = l->loaded && l->targets && l->homes && l->buckets ? plan(l) : no_memory();
	if (!ret)
		ret = allocate(l);
	if (ret)
		return fail_in(ret, "%s", l->checkpoint->path);

	for (size_t i = 0; i < count; i++)
		l->loaded->tensors[i].id = l->homes[l->loaded->tensors[i].id].id;
	return read_targets(l->gmm, l->targets, l->count, &l->opts, &wrote);
}

int gmm_checkpoint_load(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			const struct gmm_load_opts *opts, struct gmm_list **out)
{
	struct loader l = { gmm, checkpoint };
	int ret = out ? load_begin(gmm, checkpoint, opts, &l.opts) : fail_null();

	if (!ret)
		ret = load(&l);
	if (!ret)
		*out = lent_hand_over(&l.loaded->lent);
	for (size_t i = 0; ret && i < l.count && l.homes[i].id; i++)
		gmm_free(gmm, l.homes[i].id);
	if (ret && l.loaded)
		loaded_destroy(&l.loaded->lent);
	free(l.targets);
	free(l.homes);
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
