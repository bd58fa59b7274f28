// SPDX-License-Identifier: GPL-2.0
/*
 * An input is a whole file, or a header alone. That gets a length, the data that it asks
 * for, and the digests that guard its metadata. The scanner and jansson must agree on each file.
 */
#include <endian.h>

#include "checkpoint/shard.h"
#include "fuzz.h"

static struct gmm *gmm;
static bool no_scan;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
typeof(header_scan) __real_header_scan, __wrap_header_scan;

bool __wrap_header_scan(struct shard *shard, char *text, size_t length)
{
	return !no_scan && __real_header_scan(shard, text, length);
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* Gives its list or its error. */
static struct bytes open_file(struct bytes file, bool scan, struct gmm_checkpoint **out)
{
	no_scan = !scan;
	*out = NULL;
	if (refused(gmm_checkpoint_open_memory(file.at, file.size, out)))
		return (struct bytes){ strdup(gmm_last_error()), strlen(gmm_last_error()) };
	return list_checkpoint(*out);
}

/* Whether it has overwritten the digits of @key, which is in quotes. */
static bool set_sum(struct bytes file, const char *key, uint64_t sum)
{
	char *at = memmem(file.at, file.size, key, strlen(key));

	if (!at || at + strlen(key) + SUM_DIGITS > file.at + file.size)
		return false;
	sum_print(at + strlen(key), sum);
	return true;
}

static bool mend_layout(struct bytes file, const struct gmm_checkpoint *checkpoint)
{
	struct gmm_entry e = { .size = sizeof(e) };
	uint64_t digest = 0;

	for (size_t i = 0; !gmm_checkpoint_entry(checkpoint, i, &e); i++)
		if (e.bytes)
			digest = layout_add(digest, e.name, e.dtype, e.ndim, e.shape);
	return (e.flags & GMM_ENTRY_REWRITTEN) && set_sum(file, "\"" LAYOUT_KEY "\":\"", digest);
}

static void try_file(struct bytes file, bool mend)
{
	struct gmm_checkpoint *scanned, *parsed;

	check_same(open_file(file, true, &scanned), open_file(file, false, &parsed));
	gmm_checkpoint_close(parsed);
	if (!scanned)
		return;
	use_checkpoint(gmm, scanned);
	mend = mend && mend_layout(file, scanned);
	gmm_checkpoint_close(scanned);
	if (mend)
		try_file(file, false);
}

static struct bytes complete(const uint8_t *text, size_t size)
{
	json_t *header = json_loadb((const char *)text, size, JSON_ALLOW_NUL, NULL), *entry;
	const json_t *views = json_object_get(json_object_get(header, METADATA_KEY), VIEWS_KEY);
	uint64_t length = htole64(size), data = 0;
	struct bytes file;
	const char *name;

	json_object_foreach(header, name, entry) {
		const json_t *span =
			json_object_get(entry, "data_offsets") ?: json_array_get(entry, 2);

		data = max_u64(data, json_integer_value(json_array_get(span, 1)));
	}
	file.size = sizeof(length) + size + (data <= DATA_MAX ? data : 0);
	file.at = malloc(file.size);
	memcpy(mempcpy(file.at, &length, sizeof(length)), text, size);
	for (size_t i = sizeof(length) + size; i < file.size; i++)
		file.at[i] = i % 251;
	set_sum(file, "\"" VIEWS_SUM_KEY "\":\"",
		checksum(json_string_value(views) ?: "", json_string_length(views)));
	if (size > HEADER_SUM_SIZE && strchr(" \t", text[size - 2]) &&
	    strchr(" \t", text[size - 1 - HEADER_SUM_SIZE])) {
		char *start = file.at + sizeof(length);

		size -= 1 + HEADER_SUM_SIZE;
		header_sum_print(start + size, checksum(start, size));
	}
	json_decref(header);
	return file;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	gmm = open_context("host");
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct bytes file;

	if (size < 2 || memcmp(data, "{\"", 2) != 0) {
		try_file((struct bytes){ (char *)data, size }, false);
		return 0;
	}
	file = complete(data, size);
	try_file(file, true);
	free(file.at);
	return 0;
}
