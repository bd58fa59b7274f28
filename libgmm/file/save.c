// SPDX-License-Identifier: MIT
#include <endian.h>
#include <fcntl.h>
#include <string.h>

#include "core/opts.h"
#include "file/checkpoint.h"
#include "file/io.h"
#include "file/replace.h"
#include "file/save.h"
#include "storage/stream.h"
#include "tensor/tensor.h"

/* The reference's order. Wider elements come first, so every tensor is aligned. */
static int by_dtype_and_name(const void *left, const void *right)
{
	const struct item *a = left, *b = right;

	return a->dtype != b->dtype ? compare(b->dtype, a->dtype) : strcmp(a->name, b->name);
}

static int add_entry(json_t *header, const struct item *item, json_int_t begin)
{
	json_int_t end = begin + item->data.size;
	int ret = check_utf8("the name", item->name);

	if (ret)
		return ret;
	if (!strcmp(item->name, METADATA_KEY))
		return fail(-EINVAL, "the format keeps the name " METADATA_KEY " for itself");
	if (json_object_get(header, item->name))
		return fail(-EEXIST, "two tensors are named \"%s\"", item->name);
	if (json_object_set_new(
		    header, item->name,
		    json_pack("{s:s, s:o, s:[I, I]}", "dtype", gmm_dtype_name(item->dtype), "shape",
			      json_dims(item->ndim, item->shape), "data_offsets", begin, end)))
		return no_memory();
	return 0;
}

/* Writes the length and the JSON, padded with spaces to a multiple of 8. */
static int write_header(int fd, const json_t *header, uint64_t *data_start)
{
	char *text = json_dumps(header, JSON_COMPACT), spaces[] = "       ";
	uint64_t length, padded;
	int ret;

	if (!text)
		return no_memory();
	length = strlen(text);
	padded = align_up(length, 8);
	*data_start = sizeof(padded) + padded;

	if (padded > HEADER_MAX) {
		ret = fail(-EINVAL, "the header is over the format's limit of %d bytes",
			   HEADER_MAX);
	} else {
		struct iovec iov[] = { { &(uint64_t){ htole64(padded) }, sizeof(padded) },
				       { text, length },
				       { spaces, padded - length } };

		ret = io_move(fd, true, iov, ARRAY_SIZE(iov), 0);
	}
	free(text);
	return ret;
}

int write_items(struct gmm *gmm, int fd, struct item *items, size_t count, json_t *metadata)
{
	struct extent *extents = new_array(count, sizeof(*extents));
	json_t *header = json_pack("{s:O}", METADATA_KEY, metadata);
	uint64_t data_start = 0, size = 0;
	int ret = 0;

	if (!extents || !header ||
	    json_object_set_new(metadata, FORMAT_KEY, json_string(FORMAT_VERSION)))
		ret = no_memory();

	qsort(items, count, sizeof(*items), by_dtype_and_name);
	for (size_t i = 0; i < count && !ret; i++) {
		ret = add_entry(header, &items[i], size);
		extents[i] = items[i].data;
		extents[i].offset = size;
		size += extents[i].size;
	}
	if (!ret)
		ret = write_header(fd, header, &data_start);
	if (!ret) {
		for (size_t i = 0; i < count; i++)
			extents[i].offset += data_start;
		/*
		 * Lets the writers run side by side. They find out themselves
		 * if there is no room.
		 */
		fallocate(fd, 0, 0, data_start + size);
		ret = transfer(gmm, fd, true, extents, count);
	}
	json_decref(header);
	free(extents);
	return ret;
}

static int read_metadata(const char *const *pairs, json_t *metadata)
{
	for (; pairs && pairs[0]; pairs += 2) {
		int ret;

		if (!pairs[1])
			return fail(-EINVAL, "metadata \"%s\" has no value", pairs[0]);
		if (!strncmp(pairs[0], "gmm.", strlen("gmm.")))
			return fail(-EINVAL, "metadata \"%s\": keys that start so are gmm's",
				    pairs[0]);
		if (json_object_get(metadata, pairs[0]))
			return fail(-EEXIST, "metadata \"%s\" is given twice", pairs[0]);
		ret = check_utf8("the key", pairs[0]);
		if (!ret)
			ret = check_utf8("the value", pairs[1]);
		if (ret)
			return ret;
		if (json_object_set_new(metadata, pairs[0], json_string(pairs[1])))
			return no_memory();
	}
	return 0;
}

/* The job runs nothing: it holds the storage, and tells afterwards if adopted memory moved. */
static int gather(struct job *job, const struct gmm_list *list, struct item *items)
{
	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_tensor *tensor = &list->tensors[i];
		struct item *item = &items[i];
		struct spot spot;
		int ret;

		*item = (struct item){ list->names[i], tensor->dtype, tensor->ndim, tensor->shape };
		ret = tensor_dense_extent(tensor, &item->data.size);
		if (!ret)
			ret = job_hold(job, tensor->id, tensor->offset, item->data.size, &spot);
		if (!ret)
			ret = streams_wait_for_contents(job->gmm, spot.storage);
		if (ret)
			return fail_in(ret, "tensor \"%s\"", item->name);
		item->data.addr = spot.addr;
		item->data.on_gpu = storage_memory(spot.storage) == MEMORY_DEVICE;
	}
	return 0;
}

static int save_held(struct job *job, const char *path, struct item *items, size_t count,
		     json_t *metadata)
{
	struct replacement file;
	int ret = streams_error(job->gmm);

	if (ret)
		return fail_in(ret, "a stream has failed, so the tensors may be incomplete");
	ret = replace_begin(&file, path);
	if (ret)
		return ret;
	ret = write_items(job->gmm, file.fd, items, count, metadata);
	if (!ret)
		ret = job_verify(job);
	return replace_end(&file, ret < 0 ? ret : 0);
}

static int save(struct gmm *gmm, const char *path, const struct gmm_list *list,
		const struct gmm_save_opts *opts)
{
	struct item *items = new_array(list->count, sizeof(*items));
	json_t *metadata = json_object();
	struct job *job = NULL;
	int ret = items && metadata ? read_metadata(opts->metadata, metadata) : no_memory();

	if (!ret)
		ret = job_create(gmm, NULL, &job);
	if (!ret)
		ret = gather(job, list, items);
	if (!ret)
		ret = save_held(job, path, items, list->count, metadata);
	job_put(job);
	json_decref(metadata);
	free(items);
	return ret;
}

int gmm_save(struct gmm *gmm, const char *path, const struct gmm_list *tensors,
	     const struct gmm_save_opts *theirs)
{
	struct gmm_save_opts opts = {};
	int ret = context_check(gmm);

	if (!ret)
		ret = opts_read(&opts, theirs);
	if (!ret)
		ret = list_check(tensors, true);
	if (ret)
		return ret;
	if (!path)
		return fail_null();
	ret = save(gmm, path, tensors, &opts);
	return ret ? fail_in(ret, "cannot save %s", path) : 0;
}
