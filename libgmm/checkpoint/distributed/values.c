// SPDX-License-Identifier: MIT
/* Lists the items that are not tensors as metadata, and the tensors inside them as tensors. */
#include <stdarg.h>
#include <stdio.h>

#include "checkpoint/distributed/internal.h"

/* A conversion copies the metadata into a header, whose size is limited. */
#define VALUE_MAX (64 * KIB)

/* Returns NULL if memory has run out. */
static __printf(2, 3) char *keep_text(struct assembly *a, const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	if (vasprintf(&text, format, args) < 0)
		text = NULL;
	va_end(args);
	return distributed_keep(a, text);
}

/* Maps each name to the text of its {"value": ...} or {"stream": ...}, with no NUL after it. */
static int parse_values(const char *text, struct metadata *found)
{
	uint64_t version = STRUCTURE_VERSION;
	struct tokenizer t = distributed_find_state(text, &version);
	int ret = distributed_check_version(version, STRUCTURE_VERSION);
	struct token name, kind, value;
	size_t length;

	for (size_t i = 0; !ret && distributed_next_pair(&t, i, &name) &&
			   distributed_expect(&t, name.type == TOKEN_STRING);
	     i++) {
		const char *key = tokenizer_decode_in_place(&name, &length);

		for (size_t k = 0; !ret && distributed_next_pair(&t, k, &kind); k++)
			if (tokenizer_take(&t, &value) &&
			    (token_is(&kind, "value") || token_is(&kind, "stream")))
				ret = vec_push(
					&found->pairs,
					(struct metadata_pair){ key, value.at, t.at - value.at });
	}
	if (!ret && t.problem)
		return fail(-EBADMSG, "it is not a valid file of values: %s", t.problem);
	return ret ?: metadata_index(found, true);
}

static int list_value(struct assembly *a, const struct value_item *item,
		      const struct metadata *found, struct metadata *metadata)
{
	const struct metadata_pair *pair = metadata_find(found, item->name);
	const char *key = item->name, *value;

	if (!pair)
		return fail(-EBADMSG,
			    "it lacks the item \"%.200s\", so it is another rank's or another "
			    "save's file",
			    item->name);
	/* Those keys mean something to a reader of a converted file. */
	if (!strcmp(key, "format") || !strncmp(key, "gmm.", strlen("gmm.")))
		key = keep_text(a, "value:%s", key);
	if (pair->length <= VALUE_MAX)
		value = keep_text(a, "%.*s", (int)pair->length, pair->value);
	else
		value = keep_text(a, "(%zu bytes of JSON, in %s)", pair->length,
				  a->files.at[item->file].name);
	if (!key || !value)
		return -ENOMEM;
	return vec_push(&metadata->pairs, (struct metadata_pair){ key, value, strlen(value) });
}

/* It is one chunk, which needs no dimensions. */
static int add_tensor(struct assembly *a, size_t file, const struct entry *stored)
{
	struct whole_tensor tensor = { { stored->name, stored->shape, stored->dtype, stored->ndim,
					 .size = stored->size } };
	int ret = 0;

	if (stored->size)
		ret = vec_push(&tensor.chunks,
			       (struct tensor_chunk){ .file = file, .stored = stored });
	if (!ret)
		ret = vec_push(&a->tensors, tensor);
	if (ret)
		free(tensor.chunks.at);
	return ret;
}

/* The @count items are all that the manifest takes from one file. */
static int add_file(struct assembly *a, const struct value_item *items, size_t count,
		    struct metadata *metadata)
{
	const struct shard *shard = &a->files.at[items->file].shard;
	const struct entry *structure = *entry_table_slot(&shard->names, STRUCTURE_NAME);
	struct metadata found = {};
	char *text = NULL;
	int ret;

	if (!structure)
		return fail(-EBADMSG, "it is not a file of values");
	ret = distributed_read_structure(structure, &text) ?:
		      distributed_verify_structure(structure, text);
	if (!ret) {
		/* Python's strings can hold surrogates. */
		tokenizer_replace_invalid_utf8(text, text + structure->size);
		ret = parse_values(text, &found);
	}
	for (size_t i = 0; i < count && !ret; i++)
		ret = list_value(a, &items[i], &found, metadata);
	metadata_clear(&found);
	free(text);

	for (size_t i = 0; i < shard->entries.count && !ret; i++)
		if (&shard->entries.at[i] != structure)
			ret = add_tensor(a, items->file, &shard->entries.at[i]);
	for (size_t i = 0; i < shard->views.count && !ret; i++)
		ret = add_tensor(a, items->file, &shard->views.at[i].entry);
	return ret;
}

/* The names point into the manifest, so their addresses are in its order. */
static int by_file(const void *left, const void *right)
{
	const struct value_item *a = left, *b = right;

	return compare(a->file, b->file) ?: compare(a->name, b->name);
}

int distributed_add_values(struct assembly *a, struct metadata *metadata)
{
	const struct value_item *items = a->values.at;

	vec_sort(&a->values, by_file);
	for (size_t first = 0, end = 0; first < a->values.count; first = end) {
		int ret;

		while (end < a->values.count && items[end].file == items[first].file)
			end++;
		ret = add_file(a, &items[first], end - first, metadata);
		if (ret)
			return fail_in(ret, "%s", a->files.at[items[first].file].name);
	}
	return 0;
}
