// SPDX-License-Identifier: MIT
/* The public calls that load a graph file: they parse it, and then build the chosen graphs. */
#include <string.h>

#include "core/opts.h"
#include "graph/file/loader.h"

static const struct loader_ops *const kinds[] = {
	[GRAPH_FILE_CAPTURED] = &loader_captured_ops,
	[GRAPH_FILE_IMPORTED] = &loader_imported_ops,
};

struct loaded_graphs {
	struct gmm_graphs list;
	struct gmm *gmm;
	struct context_child child;
	struct gmm_graph **graphs;
	char **names;
};

static void release(struct loaded_graphs *loaded)
{
	for (size_t i = 0; i < loaded->list.count; i++) {
		gmm_graph_destroy(loaded->graphs[i]);
		free(loaded->names[i]);
	}
	free(loaded->graphs);
	free(loaded->names);
	free(loaded);
}

static int build_graphs(struct graph_loader *l, struct loaded_graphs *loaded)
{
	const struct loader_ops *ops = kinds[l->file.kind];
	size_t count = l->file.graphs.count;
	int ret;

	l->images = new_array(l->file.checkpoint->entries.count, sizeof(struct image *));
	loaded->graphs = new_array(count, sizeof(struct gmm_graph *));
	loaded->names = new_array(count, sizeof(char *));
	if (!l->images || !loaded->graphs || !loaded->names)
		return no_memory();
	loaded->gmm = l->gmm;
	loaded->list =
		(struct gmm_graphs){ count, loaded->graphs, (const char *const *)loaded->names };

	ret = ops->begin(l);
	for (size_t i = 0; i < count && !ret; i++) {
		struct parsed_graph *parsed = &l->file.graphs.at[i];

		loaded->names[i] = strdup(parsed->name);
		ret = loaded->names[i] ? ops->build(l, parsed, &loaded->graphs[i]) : no_memory();
		if (ret)
			error_prefix("graph \"%.200s\"", parsed->name);
	}
	return ret || !ops->finish ? ret : ops->finish(l, &loaded->list);
}

static int parse(struct graph_loader *l, bool only_one)
{
	int ret = graph_parse_manifest(&l->file) ?: kinds[l->file.kind]->check(l);
	size_t count = json_array_size(l->file.names);

	if (!ret && only_one && !l->opts.name && count > 1)
		return fail(-EINVAL, "it holds %zu graphs; name one, or call gmm_graphs_load()",
			    count);
	return ret ? ret : graph_parse_graphs(&l->file, l->opts.name);
}

static int load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		bool only_one, struct loaded_graphs **out)
{
	int ret = path ? context_check(gmm) : fail(-EINVAL, "the path is NULL");
	struct graph_loader l = { gmm };

	if (!ret)
		ret = opts_read(&l.opts, opts);
	if (!ret)
		ret = check_flags(l.opts.flags, GMM_GRAPH_LOAD_ANY_DEVICE | GMM_GRAPH_LOAD_TEST);
	if (!ret)
		ret = check_flags(l.opts.reserved, 0);
	if (!ret)
		ret = checkpoint_open_safetensors(path, &l.file.checkpoint);
	if (ret)
		return ret;

	*out = calloc(1, sizeof(**out));
	ret = *out ? parse(&l, only_one) ?: build_graphs(&l, *out) : no_memory();
	free(l.images);
	free(l.kernels);
	import_put_storages(l.storages);
	arena_put(l.arena);
	graph_file_release(&l.file);
	if (ret && *out)
		release(*out);
	return ret ? fail_in(ret, "%s", path) : 0;
}

static void destroy_child(struct context_child *child)
{
	struct loaded_graphs *loaded = container_of(child, struct loaded_graphs, child);

	context_remove(loaded->gmm, child);
	release(loaded);
}

int gmm_graphs_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		    struct gmm_graphs **out)
{
	struct loaded_graphs *loaded;
	int ret = out ? load(gmm, path, opts, false, &loaded) : fail_null();

	if (ret)
		return ret;
	for (size_t i = 0; i < loaded->list.count; i++)
		graph_take_ownership(loaded->graphs[i]);
	context_add(gmm, &loaded->child, destroy_child);
	*out = &loaded->list;
	return 0;
}

void gmm_graphs_release(struct gmm_graphs *graphs)
{
	struct loaded_graphs *loaded =
		graphs ? container_of(graphs, struct loaded_graphs, list) : NULL;

	if (loaded && !context_inherited(loaded->gmm))
		destroy_child(&loaded->child);
}

int gmm_graph_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		   struct gmm_graph **out)
{
	struct loaded_graphs *loaded;
	int ret = out ? load(gmm, path, opts, true, &loaded) : fail_null();

	if (ret)
		return ret;
	*out = loaded->graphs[0];
	loaded->graphs[0] = NULL;
	release(loaded);
	return 0;
}
