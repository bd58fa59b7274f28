// SPDX-License-Identifier: MIT
/* Decides which tensors a conversion writes, under which names and dtypes, and which as views. */
#include <fnmatch.h>

#include "convert.h"

const char *metadata_value(const struct gmm_checkpoint *checkpoint, const char *wanted)
{
	const char *key, *value;

	for (size_t i = 0; !gmm_checkpoint_metadata(checkpoint, i, &key, &value, NULL); i++)
		if (!strcmp(key, wanted))
			return value;
	return NULL;
}

const char *name_under_key(const struct args *args, const char *name)
{
	size_t length;

	if (!args->key)
		return name;
	length = strlen(args->key) - ends_with(args->key, ".");
	return !strncmp(name, args->key, length) && name[length] == '.' ? name + length + 1 : NULL;
}

bool name_matches(const char *pattern, const char *name)
{
	return !strcmp(pattern, name) || !fnmatch(pattern, name, 0);
}

static void select_entries(struct weights *w, const struct args *args)
{
	struct plan *plan = &w->plan;
	size_t all = 0;

	for_each_entry(w->source, i, entry)
		all++;
	plan->entries = or_exit(calloc(all + 1, sizeof(*plan->entries)));
	plan->origins = or_exit(calloc(all + 1, sizeof(*plan->origins)));
	for_each_entry(w->source, i, entry) {
		const char *name = name_under_key(args, entry.name);

		if (!name)
			continue;
		plan->origins[plan->count] = (struct planned_entry){ entry, i, plan->count };
		plan->entries[plan->count++] = (struct gmm_writer_entry){
			name, dtype_after_cast(w->source, i, args->dtype), entry.ndim, entry.shape
		};
	}
}

static int by_index(const void *index, const void *origin)
{
	return compare(*(const size_t *)index, ((const struct planned_entry *)origin)->index);
}

/*
 * A view stays one if its base is written too. But only gmm reads views, so those of another format
 * are written whole, and its ties under every name.
 */
static void link_views(struct plan *plan, const struct gmm_checkpoint *source)
{
	const bool gmm_wrote_them = metadata_value(source, "gmm.views");

	for (size_t i = 0; i < plan->count; i++) {
		const struct gmm_entry *entry = &plan->origins[i].entry;
		const struct planned_entry *base;
		size_t index;

		if (!entry->view_of || !(gmm_wrote_them || (entry->flags & GMM_ENTRY_TIED)) ||
		    gmm_checkpoint_find(source, entry->view_of, &index))
			continue;
		base = bsearch(&index, plan->origins, plan->count, sizeof(*base), by_index);
		if (!base)
			continue;
		plan->origins[i].base = base - plan->origins;
		plan->entries[i].view_of = plan->entries[base - plan->origins].name;
		plan->entries[i].offset = entry->offset;
		plan->entries[i].strides = entry->strides;
		/* Ties are stored as in the source: safetensors' load_model refuses copies. */
		if (gmm_wrote_them &&
		    (entry->flags & (GMM_ENTRY_TIED | GMM_ENTRY_COPY)) == GMM_ENTRY_TIED)
			plan->save_flags = GMM_SAVE_TIES_ONCE;
	}
}

/* Tensors that share data share a dtype, so any of their names keeps them all. */
static void keep_matches(struct plan *plan, const char *const *patterns)
{
	struct planned_entry *origins = plan->origins;

	for (size_t i = 0; i < plan->count; i++)
		for (const char *const *pattern = patterns; *pattern; pattern++)
			if (plan->entries[i].dtype != origins[i].entry.dtype &&
			    name_matches(*pattern, plan->entries[i].name))
				origins[origins[i].base].kept = true;
	for (size_t i = 0; i < plan->count; i++)
		if (origins[origins[i].base].kept)
			plan->entries[i].dtype = origins[i].entry.dtype;
}

static void count_bytes(struct plan *plan, const struct args *args)
{
	size_t nonempty = 0;

	for (size_t i = 0; i < plan->count; i++) {
		const struct gmm_entry *entry = &plan->origins[i].entry;
		const bool is_view = plan->entries[i].view_of;

		if (is_view && (!(entry->flags & GMM_ENTRY_TIED) || plan->save_flags))
			continue;
		plan->bytes_in += is_view ? 0 : entry->bytes;
		plan->bytes_out += bytes_after_cast(entry, plan->entries[i].dtype);
		plan->new_config_dtype |= plan->entries[i].dtype == args->dtype;
		nonempty += !!entry->bytes;
	}
	plan->needs_shards = args->shard_size && plan->bytes_out > args->shard_size && nonempty > 1;
}

/* Each line of this key is a quoted name, and what that tensor is. */
static int check_none_unsupported(const struct weights *w, const struct args *args)
{
	const char *line = metadata_value(w->source, "gmm.unsupported");

	for (; line; line = strchr(line, '\n') ? strchr(line, '\n') + 1 : NULL)
		if (name_under_key(args, line + !!*line))
			return complain(
				"%.*s, which safetensors cannot hold; leave it out with --key, or convert it with PyTorch",
				(int)strcspn(line, "\n"), line);
	return EXIT_SUCCESS;
}

int plan_entries(struct weights *w, const struct args *args)
{
	struct gmm_entry first = { .size = sizeof(first), .name = "" };

	if (check_none_unsupported(w, args))
		return EXIT_FAILURE;
	select_entries(w, args);
	if (args->key && !w->plan.count) {
		gmm_checkpoint_entry(w->source, 0, &first);
		return complain(
			"--key %s: no tensor's name starts with that and a dot; the first is \"%s\"",
			args->key, first.name);
	}
	link_views(&w->plan, w->source);
	if (args->keep)
		keep_matches(&w->plan, args->keep);
	count_bytes(&w->plan, args);
	return EXIT_SUCCESS;
}
