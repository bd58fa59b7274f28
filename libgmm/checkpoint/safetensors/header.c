// SPDX-License-Identifier: MIT
/* Reads a header, and accepts what the reference implementation accepts. */
#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "checkpoint/shard.h"
#include "tensor/tensor.h"

#define SNIFF_SIZE 64

static int read_length(const struct shard *shard, uint64_t *length)
{
	uint64_t size = shard->size;
	size_t peek = min_u64(size, SNIFF_SIZE);
	char start[SNIFF_SIZE] = {};
	const char *other;
	int ret = shard_read(shard, start, peek, 0);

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

/* The reference's parser also takes an entry as an array, and a dtype as {"U8": null}. */
static const json_t *field(const json_t *entry, const char *key, size_t index)
{
	return json_array_size(entry) == 3 ? json_array_get(entry, index) :
					     json_object_get(entry, key);
}

static int read_dtype(struct entry *entry, const json_t *json)
{
	const char *name = json_string_value(json);
	bool whole = name && strlen(name) == json_string_length(json);
	void *only = json_object_size(json) == 1 ? json_object_iter((json_t *)json) : NULL;

	if (only && json_is_null(json_object_iter_value(only))) {
		name = json_object_iter_key(only);
		whole = true;
	}
	if (!name)
		return fail(-EBADMSG, "it has no dtype");
	entry->dtype = whole ? dtype_from_name(name) : 0;
	return entry->dtype ? 0 : fail(-EBADMSG, "its dtype \"%.40s\" is unknown", name);
}

static int read_entry(struct shard *shard, const char *name, const json_t *json)
{
	const json_t *shape = field(json, "shape", 1), *offsets = field(json, "data_offsets", 2);
	struct entry entry = { name, .ndim = json_array_size(shape) };
	int ret = read_dtype(&entry, field(json, "dtype", 0));
	int64_t span[2] = {};

	if (!ret)
		ret = vec_reserve(&shard->dims, shard->dims.count + entry.ndim);
	if (ret)
		return ret;
	if (!json_read_dims(shape, shard->dims.at + shard->dims.count))
		return fail(-EBADMSG, "its shape is not a list of sizes");
	shard->dims.count += entry.ndim;
	if (json_array_size(offsets) != 2 || !json_read_dims(offsets, span) || span[0] < 0 ||
	    span[1] < span[0])
		return fail(-EBADMSG, "its data_offsets are not a start and an end");
	entry.begin = span[0];
	entry.end = span[1];
	return vec_push(&shard->entries, entry);
}

static int read_metadata(struct shard *shard, json_t *metadata)
{
	const char *key;
	json_t *value;

	if (json_is_null(metadata))
		return 0;
	if (!json_is_object(metadata))
		return fail(-EBADMSG, METADATA_KEY " is not a JSON object");
	json_object_foreach(metadata, key, value)
		if (!json_is_string(value))
			return fail(-EBADMSG, "metadata \"%.200s\" is not a string", key);
	shard->metadata = json_incref(metadata);
	return 0;
}

static int parse(struct shard *shard, size_t length)
{
	const char *name;
	json_t *value;
	int ret = json_parse("header", shard->text, length, JSON_ALLOW_NUL, &shard->header);

	if (ret)
		return ret;
	json_object_foreach(shard->header, name, value) {
		bool is_tensor = strcmp(name, METADATA_KEY) != 0;

		ret = is_tensor ? read_entry(shard, name, value) : read_metadata(shard, value);
		if (ret)
			return is_tensor ? fail_in(ret, "tensor \"%.200s\"", name) : ret;
	}
	return 0;
}

static int check_size(const struct entry *entry)
{
	uint64_t bytes;

	if (shape_bytes(entry->dtype, entry->ndim, entry->shape, &bytes))
		return -EBADMSG;
	if (bytes != entry_bytes(entry))
		return fail(-EBADMSG,
			    "its dtype and shape need %" PRIu64
			    " bytes, and its data_offsets span %" PRIu64,
			    bytes, entry_bytes(entry));
	return 0;
}

static int by_offset(const void *left, const void *right)
{
	const struct entry *a = left, *b = right;

	if (a->begin != b->begin)
		return compare(a->begin, b->begin);
	return a->end != b->end ? compare(a->end, b->end) : strcmp(a->name, b->name);
}

static int check_tiling(const struct shard *shard)
{
	uint64_t size = shard->size, end = 0;

	for (size_t i = 0; i < shard->entries.count; i++) {
		const struct entry *entry = &shard->entries.at[i];

		if (entry->begin > end)
			return fail(-EBADMSG, "there is a gap in the data before tensor \"%.200s\"",
				    entry->name);
		if (entry->begin < end)
			return fail(-EBADMSG, "tensors \"%.200s\" and \"%.200s\" overlap",
				    entry[-1].name, entry->name);
		end = entry->end;
	}

	end += shard->data_start;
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

static int check_entries(struct shard *shard)
{
	struct entry *entries = shard->entries.at;
	const int64_t *dims = shard->dims.at;
	bool sorted = true;
	int ret = names_reserve(&shard->names, shard->entries.count);

	for (size_t i = 0; i < shard->entries.count && !ret; dims += entries[i++].ndim) {
		entries[i].shard = shard;
		entries[i].shape = dims;
		sorted &= !i || by_offset(&entries[i - 1], &entries[i]) <= 0;
		ret = check_size(&entries[i]);
		if (ret)
			error_prefix("tensor \"%.200s\"", entries[i].name);
	}
	if (ret)
		return ret;
	if (!sorted)
		qsort(entries, shard->entries.count, sizeof(*entries), by_offset);

	for (size_t i = 0; i < shard->entries.count; i++) {
		struct entry **slot = names_slot(&shard->names, entries[i].name);

		if (*slot)
			return fail(-EBADMSG, "two tensors are named \"%.200s\"", entries[i].name);
		*slot = &entries[i];
	}
	return check_tiling(shard);
}

/* Starts afresh, since a scan writes to the text. */
static int read_text(struct shard *shard, size_t length)
{
	json_decref(shard->metadata);
	shard->metadata = NULL;
	shard->entries.count = shard->dims.count = 0;
	shard->text[length] = '\0';
	return shard_read(shard, shard->text, length, sizeof(uint64_t));
}

static bool is_space(char c)
{
	return c && strchr(" \t\r\n", c);
}

/*
 * The checksum is the white space before the closing brace. It is recognised by its length and by
 * any of gmm's keys, so that damage to one byte cannot hide it and leave valid JSON.
 */
static int check_header_sum(struct shard *shard, size_t length)
{
	static const char own_key[] = "\"gmm.";
	const char *text = shard->text;
	char expected[HEADER_SUM_SIZE];

	while (length && is_space(text[length - 1]))
		length--;
	if (length <= HEADER_SUM_SIZE || text[length - 1] != '}')
		return 0;
	length -= HEADER_SUM_SIZE + 1;
	for (size_t i = 0; i < HEADER_SUM_SIZE; i++)
		if (!is_space(text[length + i]))
			return 0;
	if (!memmem(text, length, own_key, strlen(own_key)))
		return 0;

	shard->header_sum = checksum(text, length);
	header_sum_print(expected, shard->header_sum);
	if (memcmp(expected, text + length, HEADER_SUM_SIZE) != 0)
		return fail(-EBADMSG, "its header is damaged: it does not match its checksum; "
				      "download or save it again");
	shard->has_header_sum = true;
	return 0;
}

int header_read(struct shard *shard)
{
	uint64_t length;
	int ret = read_length(shard, &length);

	if (ret)
		return ret;
	shard->data_start = sizeof(length) + length;
	shard->text = malloc(length + 1);
	ret = shard->text ? vec_reserve(&shard->dims, 1) : no_memory();
	if (!ret)
		ret = read_text(shard, length);
	if (!ret)
		ret = check_header_sum(shard, length);

	/* Of a name that is given twice the last counts, so that can mend what a scan found. */
	if (!ret && (!header_scan(shard, shard->text, length) || check_entries(shard))) {
		ret = read_text(shard, length);
		if (!ret)
			ret = parse(shard, length);
		if (!ret)
			ret = check_entries(shard);
	}
	return ret ? ret : extras_read(shard);
}
