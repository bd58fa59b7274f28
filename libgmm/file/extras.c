// SPDX-License-Identifier: MIT
/* What gmm adds to a file: checksums and views. */
#include <inttypes.h>
#include <string.h>

#include "file/shard.h"
#include "tensor/tensor.h"

int entry_verify(const struct entry *entry, uint64_t offset, const void *chunk, size_t size)
{
	char sum[SUM_DIGITS];

	if (!entry->sums)
		return 0;
	sum_print(sum, checksum(chunk, size));
	if (!memcmp(sum, entry->sums + offset / CHUNK_SIZE * SUM_DIGITS, SUM_DIGITS))
		return 0;
	return fail(-EBADMSG,
		    "tensor \"%.200s\" does not match its checksum, in the %zu bytes from %" PRIu64
		    " on: the file is damaged, or another tool has changed the tensor and kept "
		    "gmm's metadata, in which case turn verification off",
		    entry->name, size, offset);
}

static bool layout_matches(const struct shard *shard, const char *recorded)
{
	char text[SUM_DIGITS + 1] = "";
	uint64_t digest = 0;

	for (size_t i = 0; i < shard->entries.count; i++) {
		const struct entry *entry = &shard->entries.at[i];

		if (entry_bytes(entry))
			digest = layout_add(digest, entry->name, entry->dtype, entry->ndim,
					    entry->shape);
	}
	sum_print(text, digest);
	return !strcmp(text, recorded);
}

static int read_sums(struct shard *shard, const json_t *sums)
{
	size_t at = 0;

	for (size_t i = 0; i < shard->entries.count; i++)
		at += div_up(entry_bytes(&shard->entries.at[i]), CHUNK_SIZE) * SUM_DIGITS;
	if (at != json_string_length(sums))
		return fail(-EBADMSG,
			    "its " CHECKSUMS_KEY " has %zu digits, and its data needs %zu",
			    json_string_length(sums), at);

	at = 0;
	for (size_t i = 0; i < shard->entries.count; i++) {
		shard->entries.at[i].sums = json_string_value(sums) + at;
		at += div_up(entry_bytes(&shard->entries.at[i]), CHUNK_SIZE) * SUM_DIGITS;
	}
	shard->flags |= GMM_ENTRY_CHECKSUMS;
	return 0;
}

static bool is_tie(const struct view *view)
{
	struct gmm_tensor whole;

	return !view->tensor.offset &&
	       !gmm_tensor_init(&whole, 0, view->base->dtype, view->base->ndim,
				view->base->shape) &&
	       same_layout(&whole, &view->tensor);
}

static int read_view(struct shard *shard, struct view *view, json_t *json)
{
	struct gmm_tensor *tensor = &view->tensor;
	uint64_t extent, room;
	json_t *shape, *strides;
	json_int_t offset;
	const char *of;

	if (json_array_size(json_object_get(json, "shape")) > GMM_MAX_DIMS)
		return fail(-EBADMSG, "a view has at most %d dimensions", GMM_MAX_DIMS);
	errno = 0;
	if (json_unpack(json, "{s:s, s:I, s:o, s:o}", "of", &of, "offset", &offset, "shape", &shape,
			"strides", &strides) ||
	    json_array_size(strides) != json_array_size(shape) ||
	    !json_read_dims(shape, tensor->shape) || !json_read_dims(strides, tensor->strides))
		return errno == ENOMEM ?
			       no_memory() :
			       fail(-EBADMSG,
				    "it is not a tensor's name, an offset, a shape and strides");
	view->base = *names_slot(&shard->names, of);
	if (!view->base)
		return fail(-EBADMSG, "the file has no tensor \"%.200s\"", of);

	tensor->dtype = view->entry.dtype = view->base->dtype;
	tensor->ndim = view->entry.ndim = json_array_size(shape);
	if (tensor_extent(tensor, &extent) ||
	    shape_bytes(tensor->dtype, tensor->ndim, tensor->shape, &view->entry.end))
		return -EBADMSG;
	room = entry_bytes(view->base);
	if (shape_bytes(tensor->dtype, 1, &(int64_t){ offset }, &tensor->offset) ||
	    tensor->offset > room || extent > room - tensor->offset)
		return fail(-EBADMSG, "it reaches outside \"%.200s\"", of);
	view->tied = is_tie(view);
	return 0;
}

static int read_views(struct shard *shard, const json_t *text)
{
	const char *name;
	json_t *json;
	int ret = json_parse(VIEWS_KEY, json_string_value(text), json_string_length(text),
			     JSON_REJECT_DUPLICATES, &shard->view_names);

	if (!ret)
		ret = vec_reserve(&shard->views, json_object_size(shard->view_names));
	if (ret)
		return ret;
	json_object_foreach(shard->view_names, name, json) {
		struct view *view = &shard->views.at[shard->views.count++];

		view->entry =
			(struct entry){ name, view->tensor.shape, .shard = shard, .view = view };
		ret = *names_slot(&shard->names, name) ? fail(-EBADMSG, "a tensor has that name") :
							 read_view(shard, view, json);
		if (ret)
			return fail_in(ret, "view \"%.200s\" in " VIEWS_KEY, name);
	}
	return 0;
}

/* Also without views, since damage to their key's name looks like that. */
static int check_views_sum(const struct shard *shard, const json_t *views)
{
	const char *recorded = shard_value(shard, VIEWS_SUM_KEY);
	char text[SUM_DIGITS + 1] = "";

	sum_print(text, checksum(json_string_value(views) ?: "", json_string_length(views)));
	if (recorded && !strcmp(text, recorded))
		return 0;
	return fail(-EBADMSG,
		    "its header is damaged: " VIEWS_SUM_KEY
		    " is missing or does not match " VIEWS_KEY "; download or save it again");
}

int extras_read(struct shard *shard)
{
	const json_t *sums = json_object_get(shard->metadata, CHECKSUMS_KEY);
	const json_t *views = json_object_get(shard->metadata, VIEWS_KEY);
	const char *layout = shard_value(shard, LAYOUT_KEY);
	int ret;

	/* A newer format can still be listed. */
	if ((!layout && !sums && !views && !shard_value(shard, VIEWS_SUM_KEY)) ||
	    shard_check_format(shard))
		return 0;
	if (!layout)
		return fail(
			-EBADMSG,
			"its header is damaged: it has gmm's checksums or views, but no " LAYOUT_KEY
			"; download or save it again");
	if (!layout_matches(shard, layout)) {
		if (sums || views)
			shard->flags |= GMM_ENTRY_REWRITTEN;
		return 0;
	}
	ret = check_views_sum(shard, views);
	if (!ret && sums)
		ret = read_sums(shard, sums);
	return ret || !views ? ret : read_views(shard, views);
}
