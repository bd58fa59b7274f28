// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/components.h"
#include "checkpoint/file_names.h"
#include "io/path.h"
#include "json/jansson.h"

#define COMPONENTS_MAX 256

/* Its checkpoint gives its shards to the pipeline, and keeps what their entries point into. */
struct component {
	struct component *next;
	struct gmm_checkpoint *checkpoint;
	char *names; /* of its entries, with the prefix */
	char name[];
};

struct component_search {
	const char *pipeline, *variant;
	struct component **tail;
	bool found_variant;
};

bool components_is_pipeline(const char *path)
{
	return !strcmp(basename(path), PIPELINE_STEM ".json") ||
	       !fnmatch(PIPELINE_STEM ".?*.json", basename(path), 0);
}

static int read_model_index(const char *pipeline, json_t **out)
{
	char *path = path_beside(pipeline, PIPELINE_STEM ".json"), *text = NULL;
	struct source *source = NULL;
	int ret = path ? source_file_open(AT_FDCWD, path, &source) : no_memory();

	if (!ret && source->size > INDEX_MAX)
		ret = fail(-EBADMSG, "it is too large for a pipeline's description");
	if (!ret) {
		text = calloc(source->size + MAGIC_SIZE, 1);
		ret = text ? source_read(source, text, source->size, 0) : no_memory();
	}
	if (!ret) {
		const size_t start = checkpoint_text_start(text);

		ret = json_parse("text", text + start, source->size - start, 0, out);
	}
	source_close(source);
	free(text);
	free(path);
	return ret;
}

static bool has_weights(const char *class_name)
{
	static const char *const others[] = { "Scheduler", "Tokenizer", "Processor", "Extractor",
					      "Guidance" };

	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		if (strstr(class_name, others[i]))
			return false;
	return true;
}

/*
 * As in diffusers, one that lacks the variant gives its usual weights, and never another variant.
 */
static int locate_weights(struct component_search *search, const char *dir, char **out)
{
	struct weights_name found;
	int ret;

	if (access(dir, F_OK))
		return fail(
			-ENOENT,
			"its directory is missing; download it, or open the other components one by one");
	ret = checkpoint_locate(dir, search->variant, out);
	search->found_variant |= !ret;
	if (ret != -ENOENT || !search->variant)
		return ret;
	ret = checkpoint_locate(dir, NULL, out);
	if (!ret && file_names_parse(basename(*out), NULL, &found) && *found.variant)
		return fail(-ENOENT, "it has the variant \"%s\", but not \"%s\" or usual weights",
			    found.variant, search->variant);
	return ret;
}

static int add_component(struct component_search *search, const char *name)
{
	char *dir = path_beside(search->pipeline, name), *weights = NULL;
	int ret = dir ? locate_weights(search, dir, &weights) : no_memory();
	struct component *component;

	if (!ret && components_is_pipeline(weights))
		ret = fail(-EOPNOTSUPP, "it is a pipeline too; open it by itself");
	if (!ret) {
		component = calloc(1, sizeof(*component) + strlen(name) + 1);
		ret = component ? 0 : no_memory();
	}
	if (!ret) {
		memcpy(component->name, name, strlen(name));
		*search->tail = component;
		search->tail = &component->next;
		ret = gmm_checkpoint_open(weights, &component->checkpoint) ?:
			      checkpoint_check_complete(component->checkpoint);
	}
	free(weights);
	free(dir);
	return ret ? fail_in(ret, "component \"%.200s\"", name) : 0;
}

static int open_components(struct gmm_checkpoint *pipeline, const char *variant)
{
	struct component_search search = { pipeline->path, variant, &pipeline->components };
	json_t *index = NULL, *value;
	int ret = read_model_index(pipeline->path, &index);
	const char *name;

	if (json_object_size(index) > COMPONENTS_MAX)
		ret = fail(-EBADMSG, "it has %zu keys; the limit is %d", json_object_size(index),
			   COMPONENTS_MAX);
	/* A component's value is its library and its class, or two nulls. */
	json_object_foreach(index, name, value) {
		const char *class_name = json_string_value(json_array_get(value, 1));

		if (!ret && class_name && has_weights(class_name) && *name &&
		    !strchr("._", *name) && !strchr(name, '/'))
			ret = add_component(&search, name);
	}
	json_decref(index);
	if (!ret && !pipeline->components)
		return fail(-ENOENT, "none of the pipeline's components has weights");
	if (!ret && !search.found_variant)
		return fail(-ENOENT, "no component has weights of the variant \"%s\"", variant);
	return ret;
}

static void move_shards(struct gmm_checkpoint *pipeline, struct gmm_checkpoint *from)
{
	struct shard *to = pipeline->shards + pipeline->nr_shards;

	for (size_t i = 0; i < from->copies.count; i++)
		from->copies.at[i].entry.shard =
			to + (from->copies.at[i].entry.shard - from->shards);
	if (from->suspect)
		pipeline->suspect = to + (from->suspect - from->shards);
	for (size_t i = 0; i < from->nr_shards; i++, to++) {
		memcpy(to, &from->shards[i], sizeof(*to));
		for (size_t k = 0; k < to->entries.count; k++)
			to->entries.at[k].shard = to;
		for (size_t k = 0; k < to->views.count; k++)
			to->views.at[k].entry.shard = to;
	}
	pipeline->nr_shards += from->nr_shards;
	from->nr_shards = 0;
}

static struct entry *entry_or_base(const struct gmm_checkpoint *checkpoint, size_t i)
{
	return checkpoint_at(checkpoint, i + (i >= checkpoint->entries.count));
}

static int rename_entries(struct gmm_checkpoint *pipeline, struct component *component)
{
	const struct gmm_checkpoint *from = component->checkpoint;
	const size_t count = from->entries.count + from->bases.count;
	size_t size = 1;
	char *at;

	for (size_t i = 0; i < count; i++)
		size += strlen(component->name) + strlen(entry_or_base(from, i)->name) + 2;
	at = component->names = malloc(size);
	if (!at)
		return no_memory();
	for (size_t i = 0; i < count; i++) {
		struct entry *entry = entry_or_base(from, i), **slot;
		const char *name = at;

		at += sprintf(at, "%s.%s", component->name, entry->name) + 1;
		entry->name = name;
		slot = entry_table_slot(&pipeline->names, name);
		if (*slot)
			return fail(-EBADMSG, "two components give a tensor the name \"%.200s\"",
				    name);
		*slot = entry;
	}
	return 0;
}

/*
 * As in any checkpoint, the entries with data come first, then the views, then the unlisted bases.
 */
static int list_entries(struct gmm_checkpoint *pipeline, bool views)
{
	for (const struct component *c = pipeline->components; c; c = c->next) {
		for (size_t i = 0; i < c->checkpoint->entries.count; i++) {
			struct entry *entry = c->checkpoint->entries.at[i];

			if (!entry->view == views)
				continue;
			entry->index = pipeline->entries.count;
			if (views && entry->view->copy)
				entry->view->copy->index = entry->index;
			if (vec_push(&pipeline->entries, entry))
				return -ENOMEM;
		}
	}
	return 0;
}

static int list_bases(struct gmm_checkpoint *pipeline)
{
	for (const struct component *c = pipeline->components; c; c = c->next) {
		for (size_t i = 0; i < c->checkpoint->bases.count; i++) {
			c->checkpoint->bases.at[i]->index =
				pipeline->entries.count + 1 + pipeline->bases.count;
			if (vec_push(&pipeline->bases, c->checkpoint->bases.at[i]))
				return -ENOMEM;
		}
	}
	return 0;
}

static int merge(struct gmm_checkpoint *pipeline)
{
	size_t shards = 0, entries = 0;
	int ret;

	for (const struct component *c = pipeline->components; c; c = c->next) {
		shards += c->checkpoint->nr_shards;
		entries += c->checkpoint->entries.count + c->checkpoint->bases.count;
	}
	pipeline->shards = new_array(shards, sizeof(*pipeline->shards));
	ret = pipeline->shards ? entry_table_reset(&pipeline->names, entries) : no_memory();
	for (struct component *c = pipeline->components; c && !ret; c = c->next) {
		move_shards(pipeline, c->checkpoint);
		ret = rename_entries(pipeline, c);
	}
	if (!ret)
		ret = list_entries(pipeline, false) ?: list_entries(pipeline, true);
	return ret ?: list_bases(pipeline);
}

int components_open(struct gmm_checkpoint *pipeline)
{
	const char *dot = basename(pipeline->path) + strlen(PIPELINE_STEM),
		   *end = strrchr(dot, '.');
	char variant[NAME_MAX + 1];

	snprintf(variant, sizeof(variant), "%.*s", (int)(end - dot) - (end > dot), dot + 1);
	/* The files' own metadata describes tensors under other names, so it has none. */
	pipeline->metadata = &pipeline->merged_metadata;
	return open_components(pipeline, *variant ? variant : NULL) ?: merge(pipeline);
}

void components_close(struct gmm_checkpoint *pipeline)
{
	while (pipeline->components) {
		struct component *component = pipeline->components;

		pipeline->components = component->next;
		gmm_checkpoint_close(component->checkpoint);
		free(component->names);
		free(component);
	}
}
