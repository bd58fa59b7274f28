// SPDX-License-Identifier: GPL-2.0
/*
 * An input is a whole file, or a header alone. That gets a length, the data that it asks
 * for, and the digests that guard its metadata. The parser must agree with jansson.
 */
#include <endian.h>

#include "checkpoint/checkpoint.h"
#include "fuzz.h"

#define SYNTAX_ERROR "(memory): its header cannot be read as JSON"

static struct gmm *gmm;

/* What jansson refuses and the reference implementation accepts. */
static bool is_limit_of_jansson(const json_error_t *error)
{
	return json_error_code(error) == json_error_numeric_overflow ||
	       json_error_code(error) == json_error_null_byte_in_key;
}

static void check_names(const struct gmm_checkpoint *checkpoint, json_t *header)
{
	const char *name;
	json_t *value;
	size_t index;

	json_object_foreach(header, name, value)
		CHECK(!strcmp(name, METADATA_KEY) ||
		      !gmm_checkpoint_find(checkpoint, name, &index));
	json_object_foreach(json_object_get(header, METADATA_KEY), name, value) {
		const struct metadata_pair *pair = metadata_find(checkpoint->metadata, name);

		CHECK(pair && pair->length == json_string_length(value) &&
		      !memcmp(pair->value, json_string_value(value), pair->length));
	}
}

/* Returns NULL if the file is refused. */
static struct gmm_checkpoint *open_file(struct bytes file)
{
	struct gmm_checkpoint *checkpoint = NULL;
	bool failed = refused(gmm_checkpoint_open_memory(file.at, file.size, &checkpoint));
	uint64_t length;
	json_error_t error;
	json_t *header;

	/* Only at the start, since a message can quote a name that has the same words. */
	if (failed && strncmp(gmm_last_error(), SYNTAX_ERROR, strlen(SYNTAX_ERROR)) != 0)
		return NULL;
	memcpy(&length, file.at, sizeof(length));
	header = json_loadb(file.at + sizeof(length), le64toh(length), JSON_ALLOW_NUL, &error);
	/* jansson skips a NUL after a number. */
	if (memchr(file.at + sizeof(length), '\0', le64toh(length)))
		json_decrefp(&header);
	CHECK(failed ? !header : header || is_limit_of_jansson(&error));
	if (!failed) {
		free(list_checkpoint(checkpoint).at);
		check_names(checkpoint, header);
	}
	json_decref(header);
	return failed ? NULL : checkpoint;
}

/* Returns whether it has overwritten the digits of @key, which is in quotes. */
static bool set_sum(struct bytes file, const char *key, uint64_t sum)
{
	char *at = memmem(file.at, file.size, key, strlen(key));

	if (!at || at + strlen(key) + SUM_DIGITS > file.at + file.size)
		return false;
	checksum_print(at + strlen(key), sum);
	return true;
}

static bool fix_layout(struct bytes file, const struct gmm_checkpoint *checkpoint)
{
	struct gmm_entry e = { .size = sizeof(e) };
	uint64_t digest = 0;

	for (size_t i = 0; !gmm_checkpoint_entry(checkpoint, i, &e); i++)
		if (e.bytes)
			digest = safetensors_layout_add(digest, e.name, e.dtype, e.ndim, e.shape);
	return (e.flags & GMM_ENTRY_REWRITTEN) && set_sum(file, "\"" LAYOUT_KEY "\":\"", digest);
}

static void try_file(struct bytes file, bool fix)
{
	struct gmm_checkpoint *checkpoint = open_file(file);

	if (!checkpoint)
		return;
	use_checkpoint(gmm, checkpoint);
	fix = fix && fix_layout(file, checkpoint);
	gmm_checkpoint_close(checkpoint);
	if (fix)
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
		safetensors_print_header_sum(start + size, checksum(start, size));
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
