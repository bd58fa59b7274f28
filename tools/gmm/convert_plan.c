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

static int plan_entries(struct plan *plan, const struct gmm_checkpoint *source, uint32_t dtype)
{
	struct gmm_entry entry = { .size = sizeof(entry) };

	while (!gmm_checkpoint_entry(source, plan->count, &entry))
		plan->count++;
	plan->entries = calloc(plan->count + 1, sizeof(*plan->entries));
	if (!plan->entries)
		return out_of_memory();

	for (size_t i = 0; !gmm_checkpoint_entry(source, i, &entry); i++) {
		plan->entries[i] = (struct gmm_writer_entry){
			.name = entry.name,
			.dtype = dtype_after_cast(&entry, dtype),
			.ndim = entry.ndim,
			.shape = entry.shape,
			.view_of = entry.view_of,
			.offset = entry.offset,
			.strides = entry.strides,
		};
		if (!entry.view_of) {
			plan->bytes_in += entry.bytes;
			plan->bytes_out += bytes_after_cast(&entry, dtype);
		}
	}
	return EXIT_SUCCESS;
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
	free(plan->metadata);
}
