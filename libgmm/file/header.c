// SPDX-License-Identifier: MIT
/* Reads a header, and accepts what the reference implementation accepts. */
#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "file/checkpoint.h"
#include "file/io.h"
#include "tensor/tensor.h"

#define SNIFF_SIZE 64

static int read_length(const struct gmm_checkpoint *checkpoint, uint64_t *length)
{
	uint64_t size = checkpoint->stat.st_size;
	size_t peek = min_u64(size, SNIFF_SIZE);
	char start[SNIFF_SIZE] = {};
	const char *other;
	int ret = io_read(checkpoint->fd, start, peek, 0);

	if (ret)
		return ret;
	memcpy(length, start, sizeof(*length));
	*length = le64toh(*length);

	/* Any first byte can belong to a length, so only one that makes no sense is sniffed. */
	if (*length > HEADER_MAX) {
		other = sniff(start, peek);
		if (other)
			return fail(-EBADMSG, "%s", other);
	}
	if (!size)
		return fail(-EBADMSG, "the file is empty; download or save it again");
	if (size < sizeof(*length))
		return fail(-EBADMSG,
			    "truncated after %" PRIu64 " bytes; download or save it again", size);
	if (!*length)
		return fail(
			-EBADMSG,
			"not a safetensors file: it starts with zeroes, as an unfinished download may");
	if (*length > HEADER_MAX)
		return fail(-EBADMSG,
			    "not a safetensors file: its header would take %" PRIu64
			    " bytes, and the format's limit is %d",
			    *length, HEADER_MAX);
	if (*length > size - sizeof(*length))
		return fail(-EBADMSG,
			    "truncated after %" PRIu64 " bytes, inside a header of %" PRIu64
			    "; download or save it again",
			    size, *length);
	return 0;
}

static int parse(struct gmm_checkpoint *checkpoint, uint64_t length)
{
	char *text = malloc(length);
	int ret = text ? io_read(checkpoint->fd, text, length, sizeof(length)) : no_memory();

	if (!ret)
		ret = json_parse("header", text, length, JSON_ALLOW_NUL, &checkpoint->header);
	free(text);
	return ret;
}

static int read_entry(struct entry *entry, const json_t *json)
{
	const json_t *dtype = json_object_get(json, "dtype"),
		     *shape = json_object_get(json, "shape");
	const json_t *offsets = json_object_get(json, "data_offsets");
	const char *name = json_string_value(dtype);
	int64_t span[2] = {};
	uint64_t bytes;

	if (!name)
		return fail(-EBADMSG, "it has no dtype");
	entry->dtype = strlen(name) == json_string_length(dtype) ? dtype_from_name(name) : 0;
	if (!entry->dtype)
		return fail(-EBADMSG, "its dtype \"%.40s\" is unknown", name);

	entry->ndim = json_array_size(shape);
	entry->shape = new_array(entry->ndim, sizeof(*entry->shape));
	if (!entry->shape)
		return no_memory();
	if (!json_read_dims(shape, entry->shape))
		return fail(-EBADMSG, "its shape is not a list of sizes");
	if (json_array_size(offsets) != 2 || !json_read_dims(offsets, span) || span[0] < 0 ||
	    span[1] < span[0])
		return fail(-EBADMSG, "its data_offsets are not a start and an end");
	entry->begin = span[0];
	entry->end = span[1];

	if (shape_bytes(entry->dtype, entry->ndim, entry->shape, &bytes))
		return -EBADMSG;
	if (bytes != entry->end - entry->begin)
		return fail(-EBADMSG,
			    "its dtype and shape need %" PRIu64
			    " bytes, and its data_offsets span %" PRIu64,
			    bytes, entry->end - entry->begin);
	return 0;
}

static int read_metadata(struct gmm_checkpoint *checkpoint, json_t *metadata)
{
	const char *key;
	json_t *value;

	if (!json_is_object(metadata) && !json_is_null(metadata))
		return fail(-EBADMSG, METADATA_KEY " is not a JSON object");
	checkpoint->metadata = new_array(json_object_size(metadata), sizeof(*checkpoint->metadata));
	if (!checkpoint->metadata)
		return no_memory();
	json_object_foreach(metadata, key, value) {
		if (!json_is_string(value))
			return fail(-EBADMSG, "metadata \"%.200s\" is not a string", key);
		checkpoint->metadata[checkpoint->nr_metadata++] =
			(struct checkpoint_pair){ key, value };
	}
	return 0;
}

static int read_entries(struct gmm_checkpoint *checkpoint)
{
	const char *name;
	json_t *value;
	int ret;

	checkpoint->entries = new_array(json_object_size(checkpoint->header), sizeof(struct entry));
	if (!checkpoint->entries)
		return no_memory();
	json_object_foreach(checkpoint->header, name, value) {
		if (!strcmp(name, METADATA_KEY)) {
			ret = read_metadata(checkpoint, value);
			if (ret)
				return ret;
			continue;
		}
		checkpoint->entries[checkpoint->count].name = name;
		ret = read_entry(&checkpoint->entries[checkpoint->count++], value);
		if (ret)
			return fail_in(ret, "tensor \"%.200s\"", name);
	}
	return 0;
}

static int by_offset(const void *left, const void *right)
{
	const struct entry *a = left, *b = right;

	if (a->begin != b->begin)
		return compare(a->begin, b->begin);
	return a->end != b->end ? compare(a->end, b->end) : strcmp(a->name, b->name);
}

static int check_tiling(const struct gmm_checkpoint *checkpoint)
{
	uint64_t size = checkpoint->stat.st_size, end = 0;

	for (size_t i = 0; i < checkpoint->count; i++) {
		const struct entry *entry = &checkpoint->entries[i];

		if (entry->begin > end)
			return fail(-EBADMSG, "there is a gap in the data before tensor \"%.200s\"",
				    entry->name);
		if (entry->begin < end)
			return fail(-EBADMSG, "tensors \"%.200s\" and \"%.200s\" overlap",
				    entry[-1].name, entry->name);
		end = entry->end;
	}

	end += checkpoint->data_start;
	if (size < end)
		return fail(-EBADMSG,
			    "truncated: it has %" PRIu64 " of its %" PRIu64
			    " bytes; download or save it again",
			    size, end);
	if (size > end)
		return fail(-EBADMSG,
			    "it has %" PRIu64 " bytes, and its tensors end after %" PRIu64
			    "; something was appended or the header is damaged",
			    size, end);
	return 0;
}

int header_read(struct gmm_checkpoint *checkpoint)
{
	uint64_t length;
	int ret = read_length(checkpoint, &length);

	if (!ret)
		ret = parse(checkpoint, length);
	if (!ret)
		ret = read_entries(checkpoint);
	if (ret)
		return ret;
	checkpoint->data_start = sizeof(length) + length;
	qsort(checkpoint->entries, checkpoint->count, sizeof(struct entry), by_offset);
	return check_tiling(checkpoint);
}
