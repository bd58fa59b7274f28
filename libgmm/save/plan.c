// SPDX-License-Identifier: MIT
#include <string.h>

#include "save/header.h"
#include "checkpoint/safetensors/format.h"
#include "save/plan.h"
#include "tensor/tensor.h"

int plan_init(struct save_plan *plan, size_t count)
{
	*plan = (struct save_plan){ new_array(count, sizeof(*plan->entries)), count };
	plan->sorted = new_array(count, sizeof(struct save_entry *));
	plan->ranges = new_array(count, sizeof(*plan->ranges));
	plan->metadata = json_object();
	return plan->entries && plan->sorted && plan->ranges && plan->metadata ? 0 : no_memory();
}

void plan_release(struct save_plan *plan)
{
	for (size_t i = 0; plan->shards && i < plan->nr_shards; i++) {
		free(plan->shards[i].header);
		free(plan->shards[i].unlisted_sums);
	}
	free(plan->shards);
	json_decref(plan->metadata);
	json_decref(plan->index_extras);
	free(plan->entries);
	free(plan->sorted);
	free(plan->ranges);
	free(plan->names);
	*plan = (struct save_plan){};
}

int plan_set_metadata(struct save_plan *plan, const char *key, const char *value)
{
	return json_object_set_new(plan->metadata, key, json_string(value)) ? no_memory() : 0;
}

static int read_metadata(struct save_plan *plan, const char *const *pairs)
{
	int ret = 0;

	for (; !ret && pairs && pairs[0]; pairs += 2) {
		if (!pairs[1])
			return fail(-EINVAL, "metadata \"%s\" has no value", pairs[0]);
		if (is_own_key(pairs[0]))
			return fail(-EINVAL,
				    "metadata \"%s\": keys that start with \"gmm.\" are reserved",
				    pairs[0]);
		if (json_object_get(plan->metadata, pairs[0]))
			return fail(-EEXIST, "metadata \"%s\" is given twice", pairs[0]);
		ret = json_check_utf8("the key", pairs[0]);
		if (!ret)
			ret = json_check_utf8("the value", pairs[1]);
		if (!ret)
			ret = plan_set_metadata(plan, pairs[0], pairs[1]);
	}
	return ret;
}

static int check_name(const char *name)
{
	if (!strcmp(name, METADATA_KEY))
		return fail(-EINVAL, "the format reserves the name " METADATA_KEY);
	return json_check_utf8("the name", name);
}

static int by_name(const void *a, const void *b)
{
	return strcmp((*(struct save_entry *const *)a)->entry.name,
		      (*(struct save_entry *const *)b)->entry.name);
}

/* Copies and checks the names, and leaves @plan->sorted in their order. */
static int take_names(struct save_plan *plan)
{
	size_t size = 0;
	char *at;

	for (size_t i = 0; i < plan->count; i++) {
		int ret = check_name(plan->entries[i].entry.name);

		if (ret)
			return ret;
		size += strlen(plan->entries[i].entry.name) + 1;
	}
	at = plan->names = new_array(size, 1);
	if (!at)
		return no_memory();
	for (size_t i = 0; i < plan->count; i++) {
		const char *name = plan->entries[i].entry.name;

		plan->sorted[i] = &plan->entries[i];
		plan->entries[i].entry.name = at;
		at = stpcpy(at, name) + 1;
	}

	qsort(plan->sorted, plan->count, sizeof(struct save_entry *), by_name);
	for (size_t i = 1; i < plan->count; i++)
		if (!by_name(&plan->sorted[i - 1], &plan->sorted[i]))
			return fail(-EEXIST, "two tensors are named \"%s\"",
				    plan->sorted[i]->entry.name);
	return 0;
}

/* Sets *@reach to the elements that a view spans. Returns false if that overflows. */
static bool measure_view(const struct gmm_writer_entry *view, uint64_t *reach, bool *dense)
{
	uint64_t count = 1, step;

	*reach = 1;
	*dense = true;
	for (uint32_t i = 0; i < view->ndim; i++)
		if (!view->shape[i])
			*reach = 0;
	for (uint32_t i = view->ndim; *reach && i--; count *= view->shape[i]) {
		int64_t stride = view->strides ? view->strides[i] : (int64_t)count;

		if (view->shape[i] == 1)
			continue;
		*dense &= stride == (int64_t)count;
		if (stride < 0 || __builtin_mul_overflow(view->shape[i] - 1, stride, &step) ||
		    __builtin_add_overflow(*reach, step, reach))
			return false;
	}
	return true;
}

/* Leaves room for the header below the largest offset in a file. */
static int add_data(struct save_plan *plan, const struct save_entry *item)
{
	plan->data_size += item->bytes;
	if (plan->data_size > INT64_MAX / 2)
		return fail(-EINVAL, "the tensors have more bytes than a file can hold");
	return 0;
}

/* A caller's record of a tie would repeat gmm's, or wrongly say that a name was left out. */
static void drop_repeated_record(struct save_plan *plan, const struct save_entry *item)
{
	const char *value = json_string_value(json_object_get(plan->metadata, item->entry.name));

	if (item->tied && value && !strcmp(value, item->base->entry.name))
		json_object_del(plan->metadata, item->entry.name);
}

static int link_view(struct save_plan *plan, struct save_entry *item)
{
	const struct gmm_writer_entry *view = &item->entry, *base;
	const struct save_entry wanted = { .entry.name = view->view_of }, *key = &wanted;
	struct save_entry **found =
		bsearch(&key, plan->sorted, plan->count, sizeof(struct save_entry *), by_name);
	uint64_t bits = gmm_dtype_bits(view->dtype), reach, room;
	bool dense;

	if (!found || (*found)->entry.view_of)
		return fail(-EINVAL, "it is a view of \"%s\", which is no tensor with data",
			    view->view_of);
	base = &(*found)->entry;
	if (base->dtype != view->dtype)
		return fail(-EINVAL, "it is a view of \"%s\", which has another dtype", base->name);
	if (view->ndim > GMM_MAX_DIMS)
		return fail(-EINVAL, "a view has at most %d dimensions", GMM_MAX_DIMS);
	room = (*found)->bytes * 8 / bits;
	if (!measure_view(view, &reach, &dense) || view->offset > room ||
	    reach > room - view->offset)
		return fail(-EINVAL, "it is a view that is not inside \"%s\"", base->name);

	item->base = *found;
	item->tied = dense && !view->offset && view->ndim == base->ndim &&
		     (!view->ndim ||
		      !memcmp(view->shape, base->shape, view->ndim * sizeof(*view->shape)));
	if (bits < 8 && !item->tied)
		return fail(-EINVAL, "a view of %s must equal the tensor that it is a view of",
			    gmm_dtype_name(view->dtype));
	drop_repeated_record(plan, item);
	if (!item->tied || !plan->copies) {
		(*found)->has_views = true;
		return 0;
	}

	item->base = NULL;
	item->tied = false;
	item->original = *found;
	item->next_copy = (*found)->next_copy;
	(*found)->next_copy = item;
	return add_data(plan, item);
}

static int measure_entries(struct save_plan *plan)
{
	for (struct save_entry *item = plan->entries; item < plan->entries + plan->count; item++) {
		const struct gmm_writer_entry *e = &item->entry;
		int ret = e->ndim && !e->shape ?
				  fail(-EINVAL, "its shape is NULL") :
				  tensor_shape_bytes(e->dtype, e->ndim, e->shape, &item->bytes);

		if (ret)
			return fail_in(ret, "tensor \"%s\"", e->name);
		ret = e->view_of ? 0 : add_data(plan, item);
		if (ret)
			return ret;
	}
	for (struct save_entry *item = plan->entries; item < plan->entries + plan->count; item++) {
		int ret = item->entry.view_of ? link_view(plan, item) : 0;

		if (ret)
			return fail_in(ret, "tensor \"%s\"", item->entry.name);
	}
	return 0;
}

/* Goes in the order of the names, so that a layer tends to stay in one shard. */
static void assign_shards(struct save_plan *plan, uint64_t limit)
{
	uint64_t filled = 0;

	plan->nr_shards = 1;
	for (size_t i = 0; limit && i < plan->count; i++) {
		struct save_entry *item = plan->sorted[i];

		if (item->base)
			continue;
		if (filled && item->bytes && filled + item->bytes > limit) {
			plan->nr_shards++;
			filled = 0;
		}
		item->shard = plan->nr_shards - 1;
		filled += item->bytes;
	}
	for (struct save_entry *item = plan->entries; item < plan->entries + plan->count; item++)
		if (item->base)
			item->shard = item->base->shard;
}

/* Within a shard this is the reference's order: wider elements first, so all are aligned. */
static int by_place(const void *left, const void *right)
{
	const struct save_entry *a = *(struct save_entry *const *)left,
				*b = *(struct save_entry *const *)right;

	if (a->shard != b->shard)
		return compare(a->shard, b->shard);
	if (!a->base != !b->base)
		return a->base ? 1 : -1;
	if (a->entry.dtype != b->entry.dtype)
		return compare(b->entry.dtype, a->entry.dtype);
	return by_name(left, right);
}

static int lay_out(struct save_plan *plan)
{
	plan->shards = new_array(plan->nr_shards, sizeof(*plan->shards));
	if (!plan->shards)
		return no_memory();
	qsort(plan->sorted, plan->count, sizeof(struct save_entry *), by_place);

	for (size_t i = 0, s = 0; s < plan->nr_shards; s++) {
		struct shard_plan *shard = &plan->shards[s];

		*shard = (struct shard_plan){ plan->sorted + i, plan->ranges + i };
		for (; i < plan->count && plan->sorted[i]->shard == s; i++) {
			struct save_entry *item = plan->sorted[i];

			if (item->base) {
				shard->nr_views++;
				continue;
			}
			item->range = &shard->ranges[shard->nr_ranges++];
			*item->range = (struct write_extent){ &item->input, 0, item->bytes };
			item->offset = shard->data_size;
			shard->data_size += item->bytes;
		}
	}
	return 0;
}

static int read_index_extras(struct save_plan *plan, const char *text)
{
	int ret = json_parse("index_extras", text, strlen(text), 0, &plan->index_extras);

	return ret == -EBADMSG ? -EINVAL : ret;
}

int plan_make(struct save_plan *plan, const struct gmm_save_opts *opts)
{
	int ret = read_metadata(plan, opts->metadata);

	plan->copies = !stores_ties_once(opts->flags);
	if (!ret && opts->index_extras)
		ret = read_index_extras(plan, opts->index_extras);
	if (!ret)
		ret = take_names(plan);
	if (!ret)
		ret = measure_entries(plan);
	if (ret)
		return ret;
	plan->checksums = !(opts->flags & GMM_SAVE_NO_CHECKSUMS);
	assign_shards(plan, opts->shard_size);
	return lay_out(plan);
}

int plan_format_headers(struct save_plan *plan)
{
	size_t headers = 0;
	int ret = 0;

	if (plan->nr_shards > SHARDS_MAX)
		return fail(-EINVAL, "it would have %zu shards; the limit is %d", plan->nr_shards,
			    SHARDS_MAX);
	/* transformers and accelerate refuse a file that has metadata but not this. */
	if (!json_object_get(plan->metadata, "format"))
		ret = plan_set_metadata(plan, "format", "pt");
	for (size_t i = 0; !ret && i < plan->nr_shards; i++) {
		ret = save_format_header(plan, &plan->shards[i]);
		headers += plan->shards[i].header_size;
		if (!ret && headers > HEADERS_MAX)
			ret = fail(-EINVAL, "its shards' headers are over the limit of %d bytes",
				   HEADERS_MAX);
	}
	return ret;
}
