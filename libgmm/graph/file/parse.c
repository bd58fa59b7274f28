// SPDX-License-Identifier: MIT
/* Parses a graph file's manifest and the chosen graphs, with the steps of the file's kind. */
#include <string.h>

#include "graph/file/parse_fields.h"

static const struct {
	const char *name;
	int (*parse_manifest)(struct graph_file *file);
	int (*parse_graph)(struct graph_parser *p, json_t *json);
} kinds[] = {
	[GRAPH_FILE_CAPTURED] = { KIND_CAPTURED, graph_parse_captured_manifest,
				  graph_parse_captured },
	[GRAPH_FILE_IMPORTED] = { KIND_IMPORTED, graph_parse_imported_manifest,
				  graph_parse_imported },
};

/* The parser shares checks with the public calls, but here a violation is the file's fault. */
static int as_damage(int err)
{
	return err == -EINVAL || err == -EEXIST || err == -EOPNOTSUPP ? -EBADMSG : err;
}

static int read_json(const struct graph_file *file, const char *name, json_t **out)
{
	struct blob_data text = {};
	const struct entry *entry;
	int ret = graph_file_find_blob(file, name, &entry);

	if (!ret)
		ret = graph_file_check_size(name, entry->size, -EBADMSG);
	if (!ret)
		ret = graph_file_read_entry(entry, &text);
	if (!ret)
		ret = json_parse(name, text.bytes, text.size, JSON_REJECT_DUPLICATES, out);
	free(text.bytes);
	return ret ? ret : graph_file_check_counts(name, *out, -EBADMSG);
}

static int find_kind(struct graph_file *file)
{
	const char *kind = shard_value(file->checkpoint->shards, KIND_KEY);

	if (!kind)
		return fail(-EBADMSG,
			    "it holds tensors, not a graph; gmm_load() and \"gmm ls\" read those");
	for (file->kind = 0; file->kind < ARRAY_SIZE(kinds); file->kind++)
		if (!strcmp(kind, kinds[file->kind].name))
			return 0;
	return fail(-EOPNOTSUPP, "its " KIND_KEY " is \"%.40s\", which needs a newer libgmm", kind);
}

int graph_parse_manifest(struct graph_file *file)
{
	int ret = find_kind(file) ?: checkpoint_check_readable(file->checkpoint, true);

	if (!ret)
		ret = read_json(file, MANIFEST_NAME, &file->manifest);
	if (ret)
		return ret;
	ret = unpack(file->manifest, "{s:{s:s, s:s}, s:o}", "device", "arch", &file->arch, "model",
		     &file->model, "graphs", &file->names);
	if (!ret)
		ret = kinds[file->kind].parse_manifest(file);
	if (ret)
		return fail_in(as_damage(ret), "its manifest");
	for (size_t i = 0; i < json_array_size(file->names); i++)
		if (!json_is_string(json_array_get(file->names, i)))
			return fail(-EBADMSG, "the name of graph %zu is not a string", i);
	return json_array_size(file->names) ? 0 : fail(-EBADMSG, "its manifest names no graph");
}

static int parse_graph(struct graph_file *file, size_t index, const char *name)
{
	struct graph_parser p = { file };
	json_t *json = NULL;
	int ret = vec_push(&file->graphs, (struct parsed_graph){ index, name });

	if (ret)
		return ret;
	p.parsed = &file->graphs.at[file->graphs.count - 1];
	ret = read_json(file, blob_name(GRAPH_NAME, index), &json);
	if (!ret)
		ret = graph_parse_bindings(&p, json) ?: kinds[file->kind].parse_graph(&p, json);
	free(p.layouts.at);
	json_decref(json);
	return ret ? fail_in(as_damage(ret), "graph \"%.200s\"", name) : 0;
}

int graph_parse_graphs(struct graph_file *file, const char *name)
{
	size_t count = json_array_size(file->names);
	int ret = 0;

	for (size_t i = 0; i < count && !ret; i++) {
		const char *each = json_string_value(json_array_get(file->names, i));

		if (!name)
			ret = parse_graph(file, i, each);
		else if (!strcmp(each, name))
			return parse_graph(file, i, each);
	}
	if (!name)
		return ret;
	return fail(-ENOENT, "it has no graph \"%s\"; the first of its %zu is \"%.200s\"", name,
		    count, json_string_value(json_array_get(file->names, 0)));
}

void graph_file_release(struct graph_file *file)
{
	for (size_t i = 0; i < file->graphs.count; i++) {
		gmm_graph_destroy(file->graphs.at[i].graph);
		foreign_release(NULL, &file->graphs.at[i].foreign);
		free(file->graphs.at[i].slots);
	}
	for (size_t i = 0; i < file->kernels.count; i++) {
		free(file->kernels.at[i]->function.params.at);
		free(file->kernels.at[i]->function.attributes.at);
		free(file->kernels.at[i]);
	}
	free(file->graphs.at);
	free(file->kernels.at);
	free(file->arena.storages);
	free(file->arena.contents.at);
	free(file->arena.zeroes.at);
	json_decref(file->manifest);
	gmm_checkpoint_close(file->checkpoint);
}
