// SPDX-License-Identifier: MIT
/* Restores a file's arena: each storage at its old address, whatever else has been allocated. */
#include "alloc/alloc.h"
#include "graph/file/loader.h"
#include "stream/stream.h"

static int restore_storage(struct graph_loader *l, const struct parsed_storage *storage)
{
	const struct gmm_alloc_opts opts = { .label = storage->label,
					     .origin = l->file.checkpoint->path,
					     .place = GMM_DEVICE,
					     .flags = storage->scratch ? GMM_ALLOC_SCRATCH : 0,
					     .arena = l->arena };
	uint64_t bytes = storage->span.end - storage->span.start;
	id_vec *ids = &l->storages->ids;
	int ret = loader_charge(l, GMM_DEVICE, bytes) ?: vec_reserve(ids, ids->count + 1);

	if (!ret)
		ret = alloc_storage_at(l->gmm, storage->span.start, bytes, &opts,
				       &ids->at[ids->count]);
	ids->count += !ret;
	return ret;
}

int loader_restore_arena(struct graph_loader *l)
{
	const struct parsed_arena *arena = &l->file.arena;
	const struct gmm_arena_opts opts = { sizeof(opts), .base = arena->base,
					     .capacity = arena->capacity };
	int ret = arena->base ? gmm_arena_create(l->gmm, &opts, &l->arena) : 0;

	if (ret == -EADDRNOTAVAIL)
		error_append("; load the file earlier, or capture its graphs again");
	for (size_t i = 0; !ret && i < arena->nr_storages; i++) {
		ret = restore_storage(l, &l->file.arena.storages[i]);
		if (ret)
			error_prefix("storage %zu", i);
	}
	return ret ? fail_in(ret == -EINVAL ? -EBADMSG : ret, "its arena") : 0;
}

int loader_locate(const struct graph_loader *l, uint64_t addr, struct gmm_tensor *tensor)
{
	return gmm_lookup(l->gmm, (void *)(uintptr_t)addr, &tensor->id, &tensor->offset);
}

static int locate_range(const struct graph_loader *l, struct arena_range range,
			struct gmm_tensor *bytes)
{
	*bytes = bytes_at(0, 0, range.size);
	return loader_locate(l, range.address, bytes);
}

/* A fill uses a thread for each element, so the aligned part is filled as 64-bit words. */
int loader_fill_zeroes(struct gmm_stream *stream, const struct gmm_tensor *bytes)
{
	static const uint64_t zero;
	uint64_t size = bytes->shape[0], head;
	struct gmm_tensor parts[3];
	void *addr;
	int ret = gmm_address(stream->gmm, bytes->id, &addr);

	if (ret)
		return ret;
	head = min_u64(size, -((uintptr_t)addr + bytes->offset) % sizeof(zero));
	parts[0] = bytes_at(bytes->id, bytes->offset, head);
	parts[1] = bytes_at(bytes->id, bytes->offset + head, (size - head) / sizeof(zero));
	parts[1].dtype = GMM_U64;
	head += align_down(size - head, sizeof(zero));
	parts[2] = bytes_at(bytes->id, bytes->offset + head, size - head);
	for (size_t i = 0; i < ARRAY_SIZE(parts) && !ret; i++)
		ret = parts[i].shape[0] ? gmm_fill(stream, &parts[i], &zero) : 0;
	return ret;
}

static int read_contents(const struct graph_loader *l)
{
	size_t count = l->file.arena.contents.count;
	struct gmm_tensor *tensors = new_array(count, sizeof(*tensors));
	char(*texts)[BLOB_NAME_MAX] = new_array(count, sizeof(*texts));
	const char **names = new_array(count, sizeof(char *));
	int ret = tensors && texts && names ? 0 : no_memory();

	for (size_t i = 0; i < count && !ret; i++) {
		snprintf(texts[i], sizeof(texts[i]), MEMORY_NAME, i);
		names[i] = texts[i];
		ret = locate_range(l, l->file.arena.contents.at[i], &tensors[i]);
	}
	if (!ret && count)
		ret = gmm_checkpoint_load_into(l->gmm, l->file.checkpoint,
					       &(struct gmm_list){ count, tensors, names },
					       GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_ONE_PASS));
	free(tensors);
	free(texts);
	free(names);
	return ret == -EINVAL || ret == -ENOENT ? -EBADMSG : ret;
}

int loader_restore_contents(const struct graph_loader *l, struct gmm_stream *stream)
{
	int ret = read_contents(l);

	for (size_t i = 0; i < l->file.arena.zeroes.count && !ret; i++) {
		struct gmm_tensor bytes;

		ret = locate_range(l, l->file.arena.zeroes.at[i], &bytes);
		if (!ret)
			ret = loader_fill_zeroes(stream, &bytes);
	}
	return ret ? ret : gmm_stream_sync(stream);
}
