// SPDX-License-Identifier: MIT
/* The tensors, views and metadata that a conversion carries over. */
#include <stdlib.h>
#include <string.h>

#include "convert.h"

static const char *value_of(const struct gmm_checkpoint *checkpoint, const char *wanted)
{
	const char *key, *value;

	for (size_t i = 0; !gmm_checkpoint_metadata(checkpoint, i, &key, &value, NULL); i++)
		if (!strcmp(key, wanted))
			return value;
	return NULL;
}

/* Each shard has its own record of views. @by_file keeps those that have been read. */
static json_t *views_of(json_t *by_file, const char *file)
{
	json_t *views = json_object_get(by_file, file);
	struct gmm_checkpoint *shard;
	const char *text;

	if (views || gmm_checkpoint_open(file, &shard))
		return views;
	text = value_of(shard, "gmm.views");
	views = text ? json_loads(text, 0, NULL) : NULL;
	gmm_checkpoint_close(shard);
	return json_object_set_new_nocheck(by_file, file, views) ? NULL : views;
}

/* The library checked the record when it opened the source, and the writer checks it again. */
static int place_view(struct plan *plan, size_t index, const struct gmm_entry *entry,
		      json_t *by_file)
{
	json_t *view = json_object_get(views_of(by_file, entry->file), entry->name);
	json_t *strides = json_object_get(view, "strides");

	if (!view || json_array_size(strides) != entry->ndim || entry->ndim > GMM_MAX_DIMS)
		return complain("%s: cannot read where the view \"%s\" lies", entry->file,
				entry->name);
	for (uint32_t i = 0; i < entry->ndim; i++)
		plan->strides[index][i] = json_integer_value(json_array_get(strides, i));
	plan->entries[index].offset = json_integer_value(json_object_get(view, "offset"));
	plan->entries[index].strides = plan->strides[index];
	return EXIT_SUCCESS;
}

static int plan_entries(struct plan *plan, const struct gmm_checkpoint *source, uint32_t dtype)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	int status = EXIT_SUCCESS;
	json_t *by_file;

	while (!gmm_checkpoint_entry(source, plan->count, &entry))
		plan->count++;
	plan->entries = calloc(plan->count + 1, sizeof(*plan->entries));
	plan->strides = calloc(plan->count + 1, sizeof(*plan->strides));
	if (!plan->entries || !plan->strides)
		return out_of_memory();

	by_file = json_object();
	for (size_t i = 0; !status && !gmm_checkpoint_entry(source, i, &entry); i++) {
		plan->entries[i] = (struct gmm_writer_entry){
			.name = entry.name,
			.dtype = dtype_after_cast(&entry, dtype),
			.ndim = entry.ndim,
			.shape = entry.shape,
			.view_of = entry.view_of,
		};
		if (!entry.view_of) {
			plan->bytes_in += entry.bytes;
			plan->bytes_out += bytes_after_cast(&entry, dtype);
		} else if (!(entry.flags & GMM_ENTRY_TIED)) {
			status = place_view(plan, i, &entry, by_file);
		}
	}
	json_decref(by_file);
	return status;
}

/* The writer makes these anew: its own keys, and the record of a tie for other readers. */
static bool is_derived(const struct gmm_checkpoint *source, const char *key, const char *value)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	size_t index;

	return !strncmp(key, "gmm.", 4) ||
	       (!gmm_checkpoint_find(source, key, &index) &&
		!gmm_checkpoint_entry(source, index, &entry) && (entry.flags & GMM_ENTRY_TIED) &&
		!strcmp(entry.view_of, value));
}

static int plan_metadata(struct plan *plan, const struct gmm_checkpoint *source, bool is_model)
{
	const char *key, *value, **next;
	size_t count = 0, length;

	while (!gmm_checkpoint_metadata(source, count, &key, &value, NULL))
		count++;
	next = plan->metadata = calloc(2 * count + 3, sizeof(*plan->metadata));
	if (!next)
		return out_of_memory();

	for (size_t i = 0; !gmm_checkpoint_metadata(source, i, &key, &value, &length); i++) {
		if (is_derived(source, key, value))
			continue;
		if (strlen(value) < length)
			complain("the metadata \"%s\" holds a NUL, and is kept only up to it", key);
		*next++ = key;
		*next++ = value;
	}
	/* transformers 4 takes a file without metadata, but not metadata without this key. */
	if (is_model && !value_of(source, "format")) {
		next[0] = "format";
		next[1] = "pt";
	}
	return EXIT_SUCCESS;
}

int plan_make(struct plan *plan, const struct gmm_checkpoint *source, uint32_t dtype, bool is_model)
{
	const char *kind = value_of(source, "gmm.kind");
	int status;

	if (kind)
		return complain("the source is a %s file; only checkpoints can be converted", kind);
	status = plan_entries(plan, source, dtype);
	return status ? status : plan_metadata(plan, source, is_model);
}

void plan_release(struct plan *plan)
{
	free(plan->entries);
	free(plan->strides);
	free(plan->metadata);
}
