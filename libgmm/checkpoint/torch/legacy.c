// SPDX-License-Identifier: MIT
/*
 * The format before PyTorch 1.6: five pickles, of which the fourth has the data and the fifth lists
 * the storages' keys. Each storage follows in that order, as a 64-bit count and the elements, all
 * little-endian whatever machine wrote them.
 */
#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "checkpoint/torch/torch_file.h"

#define VERSION 1001
#define FIRST_READ (256 * KIB)
#define COUNT_SIZE sizeof(uint64_t)

enum legacy_pickle {
	LEGACY_MAGIC,
	LEGACY_VERSION,
	LEGACY_SYSTEM,
	LEGACY_DATA,
	LEGACY_KEYS,
	NR_LEGACY_PICKLES,
};

static int parse_start(struct torch_file *file, size_t size, uint32_t *roots, size_t *end)
{
	struct pickle *p = &file->pickle;
	int ret;

	pickle_clear(p);
	p->size = size;
	p->bytes = malloc(size);
	ret = p->bytes ? source_read(file->source, p->bytes, size, 0) : no_memory();
	*end = 0;
	for (int i = 0; i < NR_LEGACY_PICKLES && !ret; i++)
		ret = pickle_parse(p, end, &roots[i]);
	return ret;
}

/* Nothing says how long the pickles are. */
static int parse_pickles(struct torch_file *file, uint32_t *roots, size_t *end)
{
	const uint64_t size = file->source->size, most = min_u64(size, PICKLE_MAX);

	for (uint64_t wanted = FIRST_READ;; wanted *= 8) {
		int ret = parse_start(file, min_u64(wanted, most), roots, end);

		if (ret != PICKLE_TRUNCATED)
			return ret;
		if (wanted >= most)
			break;
	}
	if (size > most)
		return fail(-EBADMSG, "its pickle has more than %d bytes, which is the limit",
			    PICKLE_MAX);
	return fail(-EBADMSG,
		    "truncated after %" PRIu64
		    " bytes, inside its pickle; download or save it again",
		    size);
}

static int place_storages(struct torch_file *file, const struct pickle_value *keys, uint64_t at,
			  struct torch_header *headers)
{
	const struct pickle *p = &file->pickle;
	const uint64_t size = file->source->size;

	for (uint32_t cell = keys->first; cell;) {
		const struct pickle_value *key = pickle_next(p, &cell);
		struct torch_storage *storage = NULL;

		if (key->type == PICKLE_STRING)
			storage = torch_find_storage(file, p->bytes + key->at, key->length);
		if (!storage || storage->offset)
			return fail(-EBADMSG, "its list of storages does not match its pickle");
		*headers++ = (struct torch_header){ at, storage - file->storages.at };
		storage->offset = at + COUNT_SIZE;
		if (__builtin_add_overflow(storage->offset, storage->size, &at) || at > INT64_MAX)
			return fail(-EBADMSG, "the sizes of its storages overflow 64 bits");
	}
	if (at > size)
		return fail(-EBADMSG,
			    "truncated: it has %" PRIu64 " of its %" PRIu64
			    " bytes; download or save it again",
			    size, at);
	if (at < size)
		return fail(-EBADMSG,
			    "it has %" PRIu64 " bytes, and its storages end after %" PRIu64
			    "; something was appended or the pickle is damaged",
			    size, at);
	return 0;
}

static int check_counts(const struct torch_file *file, struct torch_header *headers)
{
	int ret = torch_read_headers(file->source, headers, file->storages.count, COUNT_SIZE);

	for (size_t i = 0; i < file->storages.count && !ret; i++) {
		const struct torch_storage *storage = &file->storages.at[headers[i].owner];
		uint64_t count;

		memcpy(&count, headers[i].bytes, sizeof(count));
		if (le64toh(count) != storage->size / storage->width)
			ret = fail(-EBADMSG,
				   "the storage at byte %" PRIu64 " is not of the size that its "
				   "pickle gives; download or save it again",
				   headers[i].offset);
	}
	return ret;
}

int torch_read_legacy(struct torch_file *file)
{
	const struct pickle_value *version, *keys;
	uint32_t roots[NR_LEGACY_PICKLES];
	struct torch_header *headers;
	size_t end;
	int ret = parse_pickles(file, roots, &end) ?: torch_list_storages(file);

	if (ret)
		return ret;
	file->root = roots[LEGACY_DATA];
	version = pickle_at(&file->pickle, roots[LEGACY_VERSION]);
	keys = pickle_at(&file->pickle, roots[LEGACY_KEYS]);
	if (version->type != PICKLE_INT || version->integer != VERSION)
		return fail(-EBADMSG, "it is not version %d of torch.save's legacy format",
			    VERSION);
	if (keys->type != PICKLE_LIST || keys->count != file->storages.count)
		return fail(-EBADMSG, "its list of storages does not match its pickle");

	headers = new_array(keys->count, sizeof(*headers));
	if (!headers)
		return no_memory();
	ret = place_storages(file, keys, end, headers) ?: check_counts(file, headers);
	free(headers);
	return ret;
}
