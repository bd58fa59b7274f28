// SPDX-License-Identifier: MIT
/* Reads and validates a header. Accepts what the reference implementation accepts. */
#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "checkpoint/safetensors/parse.h"
#include "tensor/tensor.h"

static uint64_t header_size(const char magic[MAGIC_SIZE])
{
	uint64_t length;

	memcpy(&length, magic, sizeof(length));
	return le64toh(length);
}

/* Without a time stamp, gzip's start is a valid length. But its next byte is 0, 2 or 4. */
static bool is_gzip(const char magic[MAGIC_SIZE])
{
	return !memcmp(magic, "\x1f\x8b\x08", 3) && (uint8_t)magic[sizeof(uint64_t)] <= 4;
}

/* The format has no magic number, and any first byte can belong to a length. */
static bool match(const char magic[MAGIC_SIZE])
{
	return header_size(magic) <= HEADER_MAX && !is_gzip(magic);
}

static int check_length(uint64_t length, uint64_t size)
{
	if (!size)
		return fail(-EBADMSG, "the file is empty; download or save it again");
	if (size < sizeof(length))
		return fail(-EBADMSG,
			    "truncated after %" PRIu64 " bytes; download or save it again", size);
	if (!length)
		return fail(
			-EBADMSG,
			"not a safetensors file: it starts with zeroes, as an unfinished download may");
	if (length > HEADER_MAX)
		return fail(-EBADMSG,
			    "not a safetensors file: its header would take %" PRIu64
			    " bytes, and the format's limit is %d",
			    length, HEADER_MAX);
	if (length > size - sizeof(length))
		return fail(-EBADMSG,
			    "truncated after %" PRIu64 " bytes, inside a header of %" PRIu64
			    "; download or save it again",
			    size, length);
	return 0;
}

static int check_size(const struct entry *entry)
{
	uint64_t bytes;

	if (entry->size > INT64_MAX)
		return fail(-EBADMSG, "its data_offsets end before they start");
	if (tensor_shape_bytes(entry->dtype, entry->ndim, entry->shape, &bytes))
		return -EBADMSG;
	if (bytes != entry->size)
		return fail(-EBADMSG,
			    "its dtype and shape need %" PRIu64
			    " bytes, and its data_offsets span %" PRIu64,
			    bytes, entry->size);
	return 0;
}

static int by_offset(const void *left, const void *right)
{
	const struct entry *a = left, *b = right;

	if (a->offset != b->offset)
		return compare(a->offset, b->offset);
	return a->size != b->size ? compare(a->size, b->size) : strcmp(a->name, b->name);
}

/* Checks that the entries cover the data exactly, and makes their offsets absolute. */
static int place_entries(struct shard *shard, uint64_t data_start)
{
	uint64_t size = shard->source->size, end = 0;

	for (size_t i = 0; i < shard->entries.count; i++) {
		struct entry *entry = &shard->entries.at[i];

		if (entry->offset > end)
			return fail(-EBADMSG, "there is a gap in the data before tensor \"%.200s\"",
				    entry->name);
		if (entry->offset < end)
			return fail(-EBADMSG, "tensors \"%.200s\" and \"%.200s\" overlap",
				    entry[-1].name, entry->name);
		end += entry->size;
		entry->offset += data_start;
	}

	end += data_start;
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

/* Enters every name, and returns how many entries a later one of the same name replaces. */
static size_t index_names(struct shard *shard)
{
	size_t replaced = 0;

	for (size_t i = 0; i < shard->entries.count; i++) {
		struct entry **slot = entry_table_slot(&shard->names, shard->entries.at[i].name);

		if (*slot) {
			(*slot)->name = NULL;
			replaced++;
		}
		*slot = &shard->entries.at[i];
	}
	return replaced;
}

/* Of entries with the same name the last wins, as in the reference implementation. */
static int sort_entries(struct shard *shard)
{
	struct entry *entries = shard->entries.at;
	const int64_t *dims = shard->dims.at;
	int ret = entry_table_reset(&shard->names, shard->entries.count);
	bool moved = !ret && index_names(shard);
	size_t kept = 0;

	for (size_t i = 0; i < shard->entries.count && !ret; dims += entries[i++].ndim) {
		entries[i].shape = dims;
		if (!entries[i].name)
			continue;
		ret = check_size(&entries[i]);
		if (ret)
			error_prefix("tensor \"%.200s\"", entries[i].name);
		moved |= kept && by_offset(&entries[kept - 1], &entries[i]) > 0;
		entries[kept++] = entries[i];
	}
	if (ret || !moved)
		return ret;
	shard->entries.count = kept;
	qsort(entries, kept, sizeof(*entries), by_offset);
	ret = entry_table_reset(&shard->names, kept);
	if (!ret)
		index_names(shard);
	return ret;
}

static bool is_space(char c)
{
	return c && strchr(" \t\r\n", c);
}

/*
 * The checksum is the white space before the closing brace. It is recognised by its length and by
 * any of gmm's keys, so that damage to one byte cannot hide it and still leave valid JSON.
 */
static int check_header_sum(struct shard *shard, const char *text, size_t length)
{
	static const char own_key[] = "\"gmm.";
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
	safetensors_print_header_sum(expected, shard->header_sum);
	if (memcmp(expected, text + length, HEADER_SUM_SIZE) != 0)
		return fail(-EBADMSG, "its header is damaged: it does not match its checksum; "
				      "download or save it again");
	shard->has_header_sum = true;
	return 0;
}

static int read_header(struct shard *shard)
{
	const uint64_t length = header_size(shard->magic);
	int ret = check_length(length, shard->source->size);
	struct header_text *text;

	if (ret)
		return ret;
	text = shard->format_data = calloc(1, sizeof(*text));
	if (!text || !(text->header = malloc(length + 1)))
		return no_memory();
	text->header[length] = '\0';
	ret = source_read(shard->source, text->header, length, sizeof(length));
	if (!ret)
		ret = check_header_sum(shard, text->header, length);
	if (!ret)
		ret = safetensors_parse_header(shard, text->header, length);
	if (!ret)
		ret = sort_entries(shard) ?: place_entries(shard, sizeof(length) + length);
	return ret ? ret : safetensors_read_gmm_keys(shard);
}

static void release(void *format_data)
{
	struct header_text *text = format_data;

	free(text->header);
	free(text->views);
	free(text->copies);
	free(text);
}

const struct format_ops safetensors_format = {
	.match = match,
	.header_size = header_size,
	.read_header = read_header,
	.release = release,
};
