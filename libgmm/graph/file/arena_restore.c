// SPDX-License-Identifier: MIT
/* Brings a file's arena back: each storage at its address, whatever else has been allocated. */
#include <inttypes.h>
#include <string.h>

#include "graph/file/import_format.h"
#include "alloc/alloc.h"
#include "stream/stream.h"
#include "tensor/tensor.h"

static int restore_storage(struct loader *l, json_t *json)
{
	struct gmm_alloc_opts opts = { .origin = l->file->path,
				       .place = GMM_DEVICE,
				       .arena = l->arena };
	id_vec *ids = &l->estate->ids;
	json_int_t address, bytes;
	int scratch;
	int ret = unpack(json, "{s:I, s:I, s:b, s?s}", "address", &address, "bytes", &bytes,
			 "scratch", &scratch, "label", &opts.label);

	if (ret)
		return ret;
	if (!arena_has(l->arena, address) || bytes < 0)
		return fail(-EBADMSG, "it lies outside the arena");
	opts.flags = scratch ? GMM_ALLOC_SCRATCH : 0;
	ret = loader_claim(l, GMM_DEVICE, bytes) ?: vec_reserve(ids, ids->count + 1);
	if (!ret)
		ret = alloc_storage_at(l->gmm, address, bytes, &opts, &ids->at[ids->count]);
	ids->count += !ret;
	return ret;
}

int restore_arena(struct loader *l)
{
	json_t *json = json_object_get(l->manifest, "arena"), *storages;
	json_int_t base, capacity;
	int ret;

	if (json_is_null(json))
		return 0;
	ret = unpack(json, "{s:I, s:I, s:o}", "base", &base, "capacity", &capacity, "storages",
		     &storages);
	if (!ret && (base <= 0 || capacity <= 0))
		ret = fail(-EBADMSG, "it has no addresses");
	if (!ret)
		ret = gmm_arena_create(l->gmm,
				       GMM_OPTS(gmm_arena_opts, .base = base, .capacity = capacity),
				       &l->arena);
	if (ret == -EADDRNOTAVAIL)
		error_append("; load the file earlier, or capture its graphs again");
	for (size_t i = 0; !ret && i < json_array_size(storages); i++) {
		ret = restore_storage(l, json_array_get(storages, i));
		if (ret)
			error_prefix("storage %zu", i);
	}
	return ret ? fail_in(ret == -EINVAL ? -EBADMSG : ret, "its arena") : 0;
}

int restore_locate(const struct loader *l, uint64_t addr, struct gmm_tensor *tensor)
{
	struct gmm_storage_info info = { .size = sizeof(info) };
	uint64_t extent;

	if (!arena_has(l->arena, addr) || tensor_extent(tensor, &extent) ||
	    gmm_lookup(l->gmm, (void *)(uintptr_t)addr, &tensor->id, &tensor->offset) ||
	    gmm_storage_query(l->gmm, tensor->id, &info) || extent > info.bytes - tensor->offset)
		return fail(-EBADMSG, "what it has at %#" PRIx64 " lies in none of its storage",
			    addr);
	return 0;
}

static int read_range(const struct loader *l, const json_t *json, struct gmm_tensor *bytes)
{
	int64_t range[2];

	if (json_array_size(json) != ARRAY_SIZE(range) || !json_read_dims(json, range))
		return fail(-EBADMSG, "a range of its arena is not an address and a size");
	*bytes = bytes_at(0, 0, range[1]);
	return restore_locate(l, range[0], bytes);
}

/* A fill has a thread for each element, so all that can be is filled as the widest. */
static int fill_zeroes(struct gmm_stream *stream, const struct gmm_tensor *bytes)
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

int queue_zeroes(struct gmm_stream *stream, const struct gmm_tensor *bytes)
{
	enum gmm_place place;
	void *addr;
	int ret = id_place(stream->gmm, bytes->id, &place);

	if (ret || place == GMM_DEVICE)
		return ret ? ret : fill_zeroes(stream, bytes);
	ret = gmm_stream_sync(stream) ?: gmm_address(stream->gmm, bytes->id, &addr);
	if (ret)
		return ret;
	memset((char *)addr + bytes->offset, 0, bytes->shape[0]);
	return gmm_touch(stream->gmm, bytes->id);
}

static int read_contents(const struct loader *l, const json_t *ranges)
{
	size_t count = json_array_size(ranges);
	struct gmm_tensor *tensors = new_array(count, sizeof(*tensors));
	char(*texts)[BLOB_NAME_MAX] = new_array(count, sizeof(*texts));
	const char **names = new_array(count, sizeof(char *));
	int ret = tensors && texts && names ? 0 : no_memory();

	for (size_t i = 0; i < count && !ret; i++) {
		snprintf(texts[i], sizeof(texts[i]), MEMORY_NAME, i);
		names[i] = texts[i];
		ret = read_range(l, json_array_get(ranges, i), &tensors[i]);
	}
	if (!ret && count)
		ret = gmm_checkpoint_load_into(l->gmm, l->file,
					       &(struct gmm_list){ count, tensors, names }, NULL);
	free(tensors);
	free(texts);
	free(names);
	return ret == -EINVAL || ret == -ENOENT ? -EBADMSG : ret;
}

int restore_contents(const struct loader *l, struct gmm_stream *stream)
{
	const json_t *arena = json_object_get(l->manifest, "arena");
	const json_t *zeroes = json_object_get(arena, "zeroes");
	const json_t *contents = json_object_get(arena, "contents");
	int ret;

	if (l->arena && (!json_is_array(zeroes) || !json_is_array(contents)))
		return fail(-EBADMSG, "its arena lacks the contents or the zeroes");
	ret = read_contents(l, contents);
	for (size_t i = 0; i < json_array_size(zeroes) && !ret; i++) {
		struct gmm_tensor bytes;

		ret = read_range(l, json_array_get(zeroes, i), &bytes) ?:
									 fill_zeroes(stream, &bytes);
	}
	return ret ? ret : gmm_stream_sync(stream);
}
