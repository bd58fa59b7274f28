// SPDX-License-Identifier: MIT
/* The text is written directly: a tree of JSON values takes longer than small tensors' data. */
#include <endian.h>
#include <stdio.h>

#include "save/header.h"
#include "checkpoint/safetensors/format.h"

/* Data starts on a block, for direct I/O, unless the padding would be much of the file. */
#define BLOCK 4096
#define TINY (16 * BLOCK)

/* Once memory has run out it takes no more, and says so in @err. */
struct text {
	VEC(char) bytes;
	int err;
};

static char *extend(struct text *t, size_t size)
{
	if (!t->err)
		t->err = vec_reserve(&t->bytes, t->bytes.count + size + 1);
	if (t->err)
		return NULL;
	t->bytes.count += size;
	return t->bytes.at + t->bytes.count - size;
}

static void put_bytes(struct text *t, const char *bytes, size_t size)
{
	char *at = extend(t, size);

	if (at)
		memcpy(at, bytes, size);
}

static void put(struct text *t, const char *string)
{
	put_bytes(t, string, strlen(string));
}

static void put_repeated(struct text *t, char c, size_t count)
{
	char *at = extend(t, count);

	if (at)
		memset(at, c, count);
}

static void put_number(struct text *t, uint64_t number)
{
	char digits[20], *at = digits + sizeof(digits);

	do
		*--at = (char)('0' + number % 10);
	while (number /= 10);
	put_bytes(t, at, digits + sizeof(digits) - at);
}

static void put_string(struct text *t, const char *string)
{
	put(t, "\"");
	for (const char *at = string;; at++) {
		unsigned char c = *at;
		char escape[8];

		if (c >= ' ' && c != '"' && c != '\\')
			continue;
		put_bytes(t, string, at - string);
		if (!c)
			break;
		snprintf(escape, sizeof(escape), c < ' ' ? "\\u%04x" : "\\%c", c);
		put(t, escape);
		string = at + 1;
	}
	put(t, "\"");
}

/* With a comma unless it is its object's first, and on a line of its own if there is @indent. */
static void put_key(struct text *t, const char *indent, const char *key)
{
	if (!t->err && t->bytes.at[t->bytes.count - 1] != '{')
		put(t, ",");
	put(t, indent);
	put_string(t, key);
	put(t, *indent ? ": " : ":");
}

static void put_pair(struct text *t, const char *indent, const char *key, const char *value)
{
	put_key(t, indent, key);
	put_string(t, value);
}

static void put_shape(struct text *t, const char *key, const struct gmm_writer_entry *entry)
{
	put_key(t, "", key);
	put(t, "[");
	for (uint32_t i = 0; i < entry->ndim; i++) {
		put(t, i ? "," : "");
		put_number(t, entry->shape[i]);
	}
	put(t, "]");
}

/* A stride that means nothing is written as a dense tensor's, so that it cannot change the file. */
static void put_strides(struct text *t, const struct item *view)
{
	const struct gmm_writer_entry *e = &view->entry;

	put(t, ",\"strides\":[");
	for (uint32_t i = 0; i < e->ndim; i++) {
		uint64_t stride = view->bytes ? 1 : 0;

		for (uint32_t j = i + 1; j < e->ndim; j++)
			stride *= e->shape[j];
		if (e->strides && view->bytes && e->shape[i] > 1)
			stride = e->strides[i];
		put(t, i ? "," : "");
		put_number(t, stride);
	}
	put(t, "]");
}

static void put_views_sum(struct text *t, const char *views)
{
	char digits[SUM_DIGITS + 1] = "";

	sum_print(digits, checksum(views, strlen(views)));
	put_pair(t, "", VIEWS_SUM_KEY, digits);
}

/* Closes the object in @inner, and makes its text the value of @key. Frees @inner. */
static void put_nested(struct text *t, const char *key, struct text *inner)
{
	put_bytes(inner, "}", sizeof("}"));
	if (inner->err)
		t->err = inner->err;
	else
		put_pair(t, "", key, inner->bytes.at);
	free(inner->bytes.at);
}

static void put_base_shapes(struct text *t, const struct shard_plan *shard)
{
	struct text shapes = {};

	put(&shapes, "{");
	for (size_t i = 0; i < shard->nr_runs; i++)
		if (shard->items[i]->has_views)
			put_shape(&shapes, shard->items[i]->entry.name, &shard->items[i]->entry);
	put_nested(t, BASE_SHAPES_KEY, &shapes);
}

static void put_copies(struct text *t, const struct shard_plan *shard)
{
	struct text copies = {};

	for (size_t i = 0; i < shard->nr_runs; i++) {
		const struct item *item = shard->items[i];

		if (!item->original)
			continue;
		if (!copies.bytes.count)
			put(&copies, "{");
		put_pair(&copies, "", item->entry.name, item->original->entry.name);
	}
	if (copies.bytes.count || copies.err)
		put_nested(t, COPIES_KEY, &copies);
}

static void put_views(struct text *t, const struct shard_plan *shard)
{
	struct text views = {};

	put(&views, "{");
	for (size_t i = 0; i < shard->nr_views; i++) {
		const struct item *view = shard->items[shard->nr_runs + i];

		put_key(&views, "", view->entry.name);
		put(&views, "{");
		put_pair(&views, "", "of", view->base->entry.name);
		put_key(&views, "", "offset");
		put_number(&views, view->entry.offset);
		put_shape(&views, "shape", &view->entry);
		put_strides(&views, view);
		put(&views, "}");
	}
	put_bytes(&views, "}", sizeof("}"));

	if (views.err) {
		t->err = views.err;
	} else {
		put_pair(t, "", VIEWS_KEY, views.bytes.at);
		put_views_sum(t, views.bytes.at);
	}
	free(views.bytes.at);
	put_base_shapes(t, shard);
}

/* The reference's record of the ties. As there, a key that is taken stays as it is. */
static void put_ties(struct text *t, const char *indent, const struct plan *plan)
{
	for (size_t i = 0; i < plan->count; i++) {
		const struct item *item = plan->sorted[i];
		const char *name = item->entry.name;

		if (!item->tied || is_own_key(name) || json_object_get(plan->metadata, name) ||
		    (plan->nr_shards > 1 && !strcmp(name, "total_size")))
			continue;
		put_pair(t, indent, name, item->base->entry.name);
	}
}

static void put_layout(struct text *t, const struct shard_plan *shard)
{
	char digits[SUM_DIGITS + 1] = "";
	uint64_t digest = 0;

	for (size_t i = 0; i < shard->nr_runs; i++) {
		const struct gmm_writer_entry *e = &shard->items[i]->entry;

		if (shard->items[i]->bytes)
			digest = layout_add(digest, e->name, e->dtype, e->ndim, e->shape);
	}
	sum_print(digits, digest);
	put_pair(t, "", LAYOUT_KEY, digits);
}

static uint64_t sums_size(const struct run *run)
{
	return div_up(run->size, CHUNK_SIZE) * SUM_DIGITS;
}

/* Returns where the blank starts. */
static size_t put_blank(struct text *t, const char *key, uint64_t digits)
{
	size_t start;

	put_key(t, "", key);
	put(t, "\"");
	start = t->bytes.count;
	/* That many are enough to get the header refused. */
	put_repeated(t, '0', min_u64(digits, HEADER_MAX));
	put(t, "\"");
	return start;
}

static void put_shard_keys(struct text *t, const struct plan *plan, struct shard_plan *shard)
{
	put_key(t, "", SHARD_COUNT_KEY);
	put(t, "\"");
	put_number(t, plan->nr_shards);
	put(t, "\"");
	if (!plan->checksums)
		shard->data_sum_at = put_blank(t, DATA_SUM_KEY, SUM_DIGITS);
	if (shard == &plan->shards[plan->nr_shards - 1])
		shard->shard_sums_at =
			put_blank(t, SHARD_SUMS_KEY, (plan->nr_shards - 1) * SUM_DIGITS);
}

/* Returns where the blanks for the chunks' checksums start. */
static size_t put_metadata(struct text *t, const struct plan *plan, struct shard_plan *shard)
{
	size_t sums = 0;
	const char *key;
	json_t *value;

	put(t, "\"" METADATA_KEY "\":{");
	json_object_foreach(plan->metadata, key, value)
		put_pair(t, "", key, json_string_value(value));
	if (plan->nr_shards == 1)
		put_ties(t, "", plan);
	put_pair(t, "", FORMAT_KEY, FORMAT_VERSION);
	put_pair(t, "", HEADER_SUM_KEY, "whitespace");
	if (plan->nr_shards > 1)
		put_shard_keys(t, plan, shard);
	if (plan->checksums || shard->nr_views)
		put_layout(t, shard);
	if (plan->checksums)
		sums = put_blank(t, CHECKSUMS_KEY, shard->sums_size);
	if (shard->nr_views)
		put_views(t, shard);
	else if (plan->checksums)
		put_views_sum(t, "");
	put_copies(t, shard);
	put(t, "}");
	return sums;
}

static void put_tensor(struct text *t, const struct item *item)
{
	put_key(t, "", item->entry.name);
	put(t, "{\"dtype\":\"");
	put(t, gmm_dtype_name(item->entry.dtype));
	put(t, "\"");
	put_shape(t, "shape", &item->entry);
	put(t, ",\"data_offsets\":[");
	put_number(t, item->offset);
	put(t, ",");
	put_number(t, item->offset + item->bytes);
	put(t, "]}");
}

static int place_sums(const struct plan *plan, struct shard_plan *shard, size_t offset)
{
	char *at = shard->header + offset;

	if (!plan->checksums)
		at = shard->unlisted_sums = new_array(shard->sums_size, 1);
	if (!at)
		return no_memory();
	for (size_t i = 0; i < shard->nr_runs; i++) {
		shard->runs[i].sums = at;
		at += sums_size(&shard->runs[i]);
	}
	return 0;
}

int compose_header(const struct plan *plan, struct shard_plan *shard)
{
	struct text t = {};
	uint64_t length;
	size_t sums;

	for (size_t i = 0; i < shard->nr_runs; i++)
		shard->sums_size += sums_size(&shard->runs[i]);
	put_repeated(&t, 0, sizeof(length));
	put(&t, "{");
	sums = put_metadata(&t, plan, shard);
	for (size_t i = 0; i < shard->nr_runs; i++)
		put_tensor(&t, shard->items[i]);
	shard->header_sum_at = t.bytes.count;
	put_repeated(&t, ' ', HEADER_SUM_SIZE);
	put(&t, "}");
	shard->header_size = align_up(t.bytes.count, shard->data_size < TINY ? 8 : BLOCK);
	put_repeated(&t, ' ', shard->header_size - t.bytes.count);

	shard->header = t.bytes.at;
	if (t.err)
		return t.err;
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

void compose_finish(const struct plan *plan, struct shard_plan *shard)
{
	const size_t start = sizeof(uint64_t);

	if (shard->data_sum_at)
		sum_print(shard->header + shard->data_sum_at,
			  checksum(shard->unlisted_sums, shard->sums_size));
	for (size_t i = 0; shard->shard_sums_at && i < plan->nr_shards - 1; i++)
		sum_print(shard->header + shard->shard_sums_at + i * SUM_DIGITS,
			  plan->shards[i].header_sum);
	shard->header_sum = checksum(shard->header + start, shard->header_sum_at - start);
	header_sum_print(shard->header + shard->header_sum_at, shard->header_sum);
}

void shard_name(char name[SHARD_NAME_MAX], unsigned int generation, size_t index, size_t count)
{
	char mark[16] = "";

	if (generation)
		snprintf(mark, sizeof(mark), "-g%u", generation);
	snprintf(name, SHARD_NAME_MAX, "model%s-%05zu-of-%05zu.safetensors", mark, index + 1,
		 count);
}

static void put_members(struct text *t, const char *indent, json_t *object)
{
	const char *key;
	json_t *value;

	json_object_foreach(object, key, value) {
		char *text = json_to_text(value);

		put_key(t, indent, key);
		if (text)
			put(t, text);
		else
			t->err = no_memory();
		free(text);
	}
}

/* Takes the library's own keys out of the caller's extras, since an index may not repeat one. */
static json_t *take_extra_metadata(const struct plan *plan)
{
	json_t *metadata = json_incref(json_object_get(plan->index_extras, "metadata"));

	json_object_del(plan->index_extras, "metadata");
	json_object_del(plan->index_extras, "weight_map");
	json_object_del(metadata, "total_size");
	for (size_t i = 0; i < plan->count; i++)
		if (plan->items[i].tied)
			json_object_del(metadata, plan->items[i].entry.name);
	return metadata;
}

int compose_index(const struct plan *plan, unsigned int generation, char **text, size_t *size)
{
	const char *indent = "\n    ";
	json_t *metadata = take_extra_metadata(plan);
	char name[SHARD_NAME_MAX];
	struct text t = {};

	put(&t, "{\n  \"metadata\": {");
	put_key(&t, indent, "total_size");
	put_number(&t, plan->data_size);
	put_ties(&t, indent, plan);
	put_members(&t, indent, metadata);
	json_decref(metadata);
	put(&t, "\n  }");
	put_members(&t, "\n  ", plan->index_extras);
	put(&t, ",\n  \"weight_map\": {");
	for (size_t s = 0; s < plan->nr_shards; s++) {
		shard_name(name, generation, s, plan->nr_shards);
		for (size_t i = 0; i < plan->shards[s].nr_runs; i++)
			put_pair(&t, indent, plan->shards[s].items[i]->entry.name, name);
	}
	put(&t, "\n  }\n}\n");
	*text = t.bytes.at;
	*size = t.bytes.count;
	if (*size > INDEX_MAX)
		return fail(-EINVAL, "the index would have %zu bytes; the limit is %d", *size,
			    INDEX_MAX);
	return t.err;
}
