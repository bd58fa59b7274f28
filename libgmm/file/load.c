// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "file/checkpoint.h"
#include "file/transfer.h"
#include "storage/alloc.h"

/* The caller may change @list, so what has to be freed is kept beside it. */
struct loaded {
	struct gmm_list list;
	char **names;
	size_t count;
	struct gmm_tensor tensors[];
};

void gmm_unload(struct gmm *gmm, struct gmm_list *list)
{
	struct loaded *loaded;

	if (!list)
		return;
	loaded = container_of(list, struct loaded, list);
	for (size_t i = 0; i < loaded->count; i++) {
		if (gmm && loaded->tensors[i].id)
			gmm_free(gmm, loaded->tensors[i].id);
		free(loaded->names[i]);
	}
	free(loaded->names);
	free(loaded);
}

static struct loaded *loaded_alloc(size_t count)
{
	struct loaded *loaded = calloc(1, sizeof(*loaded) + count * sizeof(struct gmm_tensor));
	char **names = new_array(count, sizeof(*names));

	if (!loaded || !names) {
		free(loaded);
		free(names);
		return NULL;
	}
	loaded->list = (struct gmm_list){ count, loaded->tensors, (const char *const *)names };
	loaded->names = names;
	loaded->count = count;
	return loaded;
}

static int describe(const struct entry *entry, struct gmm_tensor *tensor)
{
	uint32_t merged = entry->ndim > GMM_MAX_DIMS ? entry->ndim - GMM_MAX_DIMS : 0;
	int64_t shape[GMM_MAX_DIMS] = {};

	memcpy(shape, entry->shape + merged, (entry->ndim - merged) * sizeof(*shape));
	for (uint32_t i = 0; i < merged; i++)
		shape[0] = (uint64_t)shape[0] * entry->shape[i];
	return gmm_tensor_init(tensor, 0, entry->dtype, entry->ndim - merged, shape);
}

static void expect(struct gmm *gmm, const struct gmm_checkpoint *checkpoint, enum gmm_place place)
{
	uint64_t bytes[POOL_ARENAS] = {};

	for (size_t i = 0; i < checkpoint->count; i++) {
		size_t size =
			pool_rounded(checkpoint->entries[i].end - checkpoint->entries[i].begin);

		bytes[arena_for(size)] += size;
	}
	gather_blocks(gmm, place);
	pool_expect(gmm->pools[place], bytes);
}

/* Nobody else has the ids yet, so the memory needs no hold. */
static int allocate(struct gmm *gmm, const struct gmm_checkpoint *checkpoint, enum gmm_place place,
		    struct loaded *loaded, struct extent *extents)
{
	expect(gmm, checkpoint, place);
	for (size_t i = 0; i < checkpoint->count; i++) {
		const struct entry *entry = &checkpoint->entries[i];
		struct gmm_tensor *tensor = &loaded->tensors[i];
		struct gmm_alloc_opts opts = { .label = entry->name,
					       .origin = checkpoint->path,
					       .place = place };
		uint64_t size = entry->end - entry->begin;
		void *addr;
		int ret;

		loaded->names[i] = strdup(entry->name);
		ret = loaded->names[i] ? describe(entry, tensor) : no_memory();
		if (!ret)
			ret = storage_alloc(gmm, size, &opts, &tensor->id);
		if (!ret)
			ret = gmm_address(gmm, tensor->id, &addr);
		if (ret)
			return ret;
		extents[i] = (struct extent){ checkpoint->data_start + entry->begin, size, addr,
					      place == GMM_DEVICE && device_is_gpu(gmm->device) };
	}
	return 0;
}

static int load(struct gmm *gmm, const struct gmm_checkpoint *checkpoint, enum gmm_place place,
		struct gmm_list **out)
{
	struct extent *extents = new_array(checkpoint->count, sizeof(*extents));
	struct loaded *loaded = loaded_alloc(checkpoint->count);
	int ret = extents && loaded ? checkpoint_check_format(checkpoint) : no_memory();

	if (!ret)
		ret = allocate(gmm, checkpoint, place, loaded, extents);
	if (!ret)
		ret = transfer(gmm, checkpoint->fd, false, extents, checkpoint->count);
	if (!ret)
		ret = checkpoint_check_unchanged(checkpoint);
	free(extents);
	if (!ret)
		*out = &loaded->list;
	else if (loaded)
		gmm_unload(gmm, &loaded->list);
	return ret;
}

int gmm_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *theirs,
	     struct gmm_list **out)
{
	struct gmm_checkpoint *checkpoint;
	struct gmm_load_opts opts = {};
	int ret = context_check(gmm);

	if (!ret)
		ret = opts_read(&opts, theirs);
	if (!ret)
		ret = check_flags(opts.flags, 0);
	if (!ret)
		ret = check_place(opts.place);
	if (ret)
		return ret;
	if (!path || !out)
		return fail_null();

	ret = checkpoint_open(path, &checkpoint);
	if (!ret) {
		ret = load(gmm, checkpoint, opts.place, out);
		gmm_checkpoint_close(checkpoint);
	}
	return ret ? fail_in(ret, "%s", path) : 0;
}
