// SPDX-License-Identifier: MIT
/* The public calls that save graphs. */
#include <string.h>

#include "core/opts.h"
#include "graph/file/encode.h"

static int check_member(const struct gmm_graphs *graphs, size_t index)
{
	const char *name = graphs->names[index];
	int ret = graph_check(graphs->graphs[index]);

	if (!ret)
		ret = name ? json_check_utf8("graph", name) :
			     fail(-EINVAL, "graph %zu has no name", index);
	if (ret)
		return ret;
	if (graphs->graphs[index]->gmm != graphs->graphs[0]->gmm)
		return fail(-EINVAL, "graph \"%s\" belongs to another context than the first",
			    name);
	if (graphs->graphs[index]->ops != graphs->graphs[0]->ops)
		return fail(-EINVAL, "imported graphs and gmm's own need separate files");
	for (size_t i = 0; i < index; i++)
		if (!strcmp(graphs->names[i], name))
			return fail(-EEXIST, "two graphs are named \"%s\"", name);
	for (size_t i = 0; i < graphs->graphs[index]->nr_named && !ret; i++)
		ret = json_check_utf8("binding", graphs->graphs[index]->bindings[i].name);
	return ret;
}

int gmm_graphs_save(const struct gmm_graphs *graphs, const char *path,
		    const struct gmm_graph_save_opts *theirs)
{
	struct gmm_graph_save_opts opts = {};
	uint32_t caveats = 0;
	int ret;

	if (!graphs || !graphs->graphs || !graphs->names || !path)
		return fail_null();
	ret = opts_read(&opts, theirs);
	if (!ret)
		ret = check_flags(opts.flags, GMM_GRAPH_SAVE_TEST) ?: check_flags(opts.reserved, 0);
	if (!ret && !graphs->count)
		ret = fail(-EINVAL, "there is no graph");
	for (size_t i = 0; i < graphs->count && !ret; i++)
		ret = check_member(graphs, i);
	if (!ret && graphs->graphs[0]->import)
		ret = graph_save_imported(graphs, path, opts.flags, &caveats);
	else if (!ret)
		ret = graph_save_captured(graphs, path, opts.flags);
	if (!ret && opts.caveats)
		*opts.caveats = caveats;
	return ret ? fail_in(ret, "cannot save %s", path) : 0;
}

int gmm_graph_save(struct gmm_graph *graph, const char *path,
		   const struct gmm_graph_save_opts *opts)
{
	return gmm_graphs_save(&(struct gmm_graphs){ 1, &graph, (const char *[]){ "main" } }, path,
			       opts);
}
