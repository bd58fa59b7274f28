// SPDX-License-Identifier: MIT
#include <endian.h>
#include <stdio.h>

#include "save/header.h"
#include "checkpoint/safetensors/format.h"
#include "json/writer.h"

/* Data starts on a block boundary for direct I/O, unless the padding would be much of the file. */
#define BLOCK 4096
#define TINY (16 * BLOCK)

static void put_repeated(struct json_writer *w, char c, size_t count)
{
	char *at = json_write_space(w, count);

	if (at)
		memset(at, c, count);
}

static void put_string(struct json_writer *w, const char *string)
{
	json_write(w, "\"");
	json_write_escaped(w, string);
	json_write(w, "\"");
}

/* Adds a comma unless it is the object's first key. A non-empty @indent starts a new line. */
static void put_key(struct json_writer *w, const char *indent, const char *key)
{
	if (!w->failed && w->text[w->length - 1] != '{')
		json_write(w, ",");
	json_write(w, indent);
	put_string(w, key);
	json_write(w, *indent ? ": " : ":");
}

static void put_pair(struct json_writer *w, const char *indent, const char *key, const char *value)
{
	put_key(w, indent, key);
	put_string(w, value);
}

static void put_shape(struct json_writer *w, const char *key, const struct gmm_writer_entry *entry)
{
	put_key(w, "", key);
	json_write_dims(w, entry->ndim, entry->shape);
}

/* A stride without effect is written as a dense tensor's, so that it cannot change the file. */
static void put_strides(struct json_writer *w, const struct save_entry *view)
{
	const struct gmm_writer_entry *e = &view->entry;

	json_write(w, ",\"strides\":[");
	for (uint32_t i = 0; i < e->ndim; i++) {
		uint64_t stride = view->bytes ? 1 : 0;

		for (uint32_t j = i + 1; j < e->ndim; j++)
			stride *= e->shape[j];
		if (e->strides && view->bytes && e->shape[i] > 1)
			stride = e->strides[i];
		json_write(w, i ? "," : "");
		json_write_number(w, stride);
	}
	json_write(w, "]");
}

static void put_views_sum(struct json_writer *w, const char *views)
{
	char digits[SUM_DIGITS + 1] = "";

	checksum_print(digits, checksum(views, strlen(views)));
	put_pair(w, "", VIEWS_SUM_KEY, digits);
}

/* Closes the object in @inner, and makes its text the value of @key. Frees @inner. */
static void put_nested(struct json_writer *w, const char *key, struct json_writer *inner)
{
	json_write(inner, "}");
	if (inner->failed)
		w->failed = true;
	else
		put_pair(w, "", key, inner->text);
	free(inner->text);
}

static void put_base_shapes(struct json_writer *w, const struct shard_plan *shard)
{
	struct json_writer shapes = {};

	json_write(&shapes, "{");
	for (size_t i = 0; i < shard->nr_ranges; i++)
		if (shard->entries[i]->has_views)
			put_shape(&shapes, shard->entries[i]->entry.name,
				  &shard->entries[i]->entry);
	put_nested(w, BASE_SHAPES_KEY, &shapes);
}

static void put_copies(struct json_writer *w, const struct shard_plan *shard)
{
	struct json_writer copies = {};

	for (size_t i = 0; i < shard->nr_ranges; i++) {
		const struct save_entry *item = shard->entries[i];

		if (!item->original)
			continue;
		if (!copies.length)
			json_write(&copies, "{");
		put_pair(&copies, "", item->entry.name, item->original->entry.name);
	}
	if (copies.length || copies.failed)
		put_nested(w, COPIES_KEY, &copies);
}

static void put_views(struct json_writer *w, const struct shard_plan *shard)
{
	struct json_writer views = {};

	json_write(&views, "{");
	for (size_t i = 0; i < shard->nr_views; i++) {
		const struct save_entry *view = shard->entries[shard->nr_ranges + i];

		put_key(&views, "", view->entry.name);
		json_write(&views, "{");
		put_pair(&views, "", "of", view->base->entry.name);
		put_key(&views, "", "offset");
		json_write_number(&views, view->entry.offset);
		put_shape(&views, "shape", &view->entry);
		put_strides(&views, view);
		json_write(&views, "}");
	}
	json_write(&views, "}");

	if (views.failed) {
		w->failed = true;
	} else {
		put_pair(w, "", VIEWS_KEY, views.text);
		put_views_sum(w, views.text);
	}
	free(views.text);
	put_base_shapes(w, shard);
}

/* Records the ties as the reference implementation does, which never replaces a caller's key. */
static void put_ties(struct json_writer *w, const char *indent, const struct save_plan *plan)
{
	for (size_t i = 0; i < plan->count; i++) {
		const struct save_entry *item = plan->sorted[i];
		const char *name = item->entry.name;

		if (!item->tied || is_own_key(name) || json_object_get(plan->metadata, name) ||
		    (plan->nr_shards > 1 && !strcmp(name, "total_size")))
			continue;
		put_pair(w, indent, name, item->base->entry.name);
	}
}

static void put_layout(struct json_writer *w, const struct shard_plan *shard)
{
	char digits[SUM_DIGITS + 1] = "";
	uint64_t digest = 0;

	for (size_t i = 0; i < shard->nr_ranges; i++) {
		const struct gmm_writer_entry *e = &shard->entries[i]->entry;

		if (shard->entries[i]->bytes)
			digest = safetensors_layout_add(digest, e->name, e->dtype, e->ndim,
							e->shape);
	}
	checksum_print(digits, digest);
	put_pair(w, "", LAYOUT_KEY, digits);
}

static uint64_t sums_size(const struct write_extent *range)
{
	return div_up(range->size, CHUNK_SIZE) * SUM_DIGITS;
}

/* Writes zeroes for digits that are filled in later. Returns their offset. */
static size_t put_placeholder(struct json_writer *w, const char *key, uint64_t digits)
{
	size_t start;

	put_key(w, "", key);
	json_write(w, "\"");
	start = w->length;
	/* HEADER_MAX digits are enough to get the header refused. */
	put_repeated(w, '0', min_u64(digits, HEADER_MAX));
	json_write(w, "\"");
	return start;
}

static void put_shard_keys(struct json_writer *w, const struct save_plan *plan,
			   struct shard_plan *shard)
{
	put_key(w, "", SHARD_COUNT_KEY);
	json_write(w, "\"");
	json_write_number(w, plan->nr_shards);
	json_write(w, "\"");
	if (!plan->checksums)
		shard->data_sum_at = put_placeholder(w, DATA_SUM_KEY, SUM_DIGITS);
	if (shard == &plan->shards[plan->nr_shards - 1])
		shard->shard_sums_at =
			put_placeholder(w, SHARD_SUMS_KEY, (plan->nr_shards - 1) * SUM_DIGITS);
}

/* Returns the offset of the placeholder for the chunks' checksums. */
static size_t put_metadata(struct json_writer *w, const struct save_plan *plan,
			   struct shard_plan *shard)
{
	size_t sums = 0;
	const char *key;
	json_t *value;

	json_write(w, "\"" METADATA_KEY "\":{");
	json_object_foreach(plan->metadata, key, value)
		put_pair(w, "", key, json_string_value(value));
	if (plan->nr_shards == 1)
		put_ties(w, "", plan);
	put_pair(w, "", FORMAT_KEY, FORMAT_VERSION);
	put_pair(w, "", HEADER_SUM_KEY, "whitespace");
	if (plan->nr_shards > 1)
		put_shard_keys(w, plan, shard);
	if (plan->checksums || shard->nr_views)
		put_layout(w, shard);
	if (plan->checksums)
		sums = put_placeholder(w, CHECKSUMS_KEY, shard->sums_size);
	if (shard->nr_views)
		put_views(w, shard);
	else if (plan->checksums)
		put_views_sum(w, "");
	put_copies(w, shard);
	json_write(w, "}");
	return sums;
}

static void put_tensor(struct json_writer *w, const struct save_entry *item)
{
	put_key(w, "", item->entry.name);
	json_write(w, "{\"dtype\":\"");
	json_write(w, gmm_dtype_name(item->entry.dtype));
	json_write(w, "\"");
	put_shape(w, "shape", &item->entry);
	json_write(w, ",\"data_offsets\":[");
	json_write_number(w, item->offset);
	json_write(w, ",");
	json_write_number(w, item->offset + item->bytes);
	json_write(w, "]}");
}

static int place_sums(const struct save_plan *plan, struct shard_plan *shard, size_t offset)
{
	char *at = shard->header + offset;

	if (!plan->checksums)
		at = shard->unlisted_sums = new_array(shard->sums_size, 1);
	if (!at)
		return no_memory();
	for (size_t i = 0; i < shard->nr_ranges; i++) {
		shard->ranges[i].sums = at;
		at += sums_size(&shard->ranges[i]);
	}
	return 0;
}

int save_format_header(const struct save_plan *plan, struct shard_plan *shard)
{
	struct json_writer w = {};
	uint64_t length;
	size_t sums;

	for (size_t i = 0; i < shard->nr_ranges; i++)
		shard->sums_size += sums_size(&shard->ranges[i]);
	put_repeated(&w, 0, sizeof(length));
	json_write(&w, "{");
	sums = put_metadata(&w, plan, shard);
	for (size_t i = 0; i < shard->nr_ranges; i++)
		put_tensor(&w, shard->entries[i]);
	shard->header_sum_at = w.length;
	put_repeated(&w, ' ', HEADER_SUM_SIZE);
	json_write(&w, "}");
	shard->header_size = align_up(w.length, shard->data_size < TINY ? 8 : BLOCK);
	put_repeated(&w, ' ', shard->header_size - w.length);

	shard->header = w.text;
	if (w.failed)
		return no_memory();
	length = shard->header_size - sizeof(length);
	if (length > HEADER_MAX)
		return fail(
			-EINVAL,
			"the header is over the format's limit of %d bytes; save in smaller shards",
			HEADER_MAX);
	length = htole64(length);
	memcpy(shard->header, &length, sizeof(length));
	return plan_hashes(plan) ? place_sums(plan, shard, sums) : 0;
}

void save_finish_header(const struct save_plan *plan, struct shard_plan *shard)
{
	const size_t start = sizeof(uint64_t);

	if (shard->data_sum_at)
		checksum_print(shard->header + shard->data_sum_at,
			       checksum(shard->unlisted_sums, shard->sums_size));
	for (size_t i = 0; shard->shard_sums_at && i < plan->nr_shards - 1; i++)
		checksum_print(shard->header + shard->shard_sums_at + i * SUM_DIGITS,
			       plan->shards[i].header_sum);
	shard->header_sum = checksum(shard->header + start, shard->header_sum_at - start);
	safetensors_print_header_sum(shard->header + shard->header_sum_at, shard->header_sum);
}

void save_shard_name(char name[SHARD_NAME_MAX], unsigned int generation, size_t index, size_t count)
{
	char mark[16] = "";

	if (generation)
		snprintf(mark, sizeof(mark), "-g%u", generation);
	snprintf(name, SHARD_NAME_MAX, "model%s-%05zu-of-%05zu.safetensors", mark, index + 1,
		 count);
}

static void put_members(struct json_writer *w, const char *indent, json_t *object)
{
	const char *key;
	json_t *value;

	json_object_foreach(object, key, value) {
		char *text = json_to_text(value);

		put_key(w, indent, key);
		if (text)
			json_write(w, text);
		else
			w->failed = true;
		free(text);
	}
}

/* Takes the library's own keys out of the caller's extras, since an index may not repeat one. */
static json_t *take_extra_metadata(const struct save_plan *plan)
{
	json_t *metadata = json_incref(json_object_get(plan->index_extras, "metadata"));

	json_object_del(plan->index_extras, "metadata");
	json_object_del(plan->index_extras, "weight_map");
	json_object_del(metadata, "total_size");
	for (size_t i = 0; i < plan->count; i++)
		if (plan->entries[i].tied)
			json_object_del(metadata, plan->entries[i].entry.name);
	return metadata;
}

int save_format_index(const struct save_plan *plan, unsigned int generation, char **text,
		      size_t *size)
{
	const char *indent = "\n    ";
	json_t *metadata = take_extra_metadata(plan);
	char name[SHARD_NAME_MAX];
	struct json_writer w = {};

	json_write(&w, "{\n  \"metadata\": {");
	put_key(&w, indent, "total_size");
	json_write_number(&w, plan->data_size);
	put_ties(&w, indent, plan);
	put_members(&w, indent, metadata);
	json_decref(metadata);
	json_write(&w, "\n  }");
	put_members(&w, "\n  ", plan->index_extras);
	json_write(&w, ",\n  \"weight_map\": {");
	for (size_t s = 0; s < plan->nr_shards; s++) {
		save_shard_name(name, generation, s, plan->nr_shards);
		for (size_t i = 0; i < plan->shards[s].nr_ranges; i++)
			put_pair(&w, indent, plan->shards[s].entries[i]->entry.name, name);
	}
	json_write(&w, "\n  }\n}\n");
	*text = w.text;
	*size = w.length;
	if (*size > INDEX_MAX)
		return fail(-EINVAL, "the index would have %zu bytes; the limit is %d", *size,
			    INDEX_MAX);
	return w.failed ? no_memory() : 0;
}
