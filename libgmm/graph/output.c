// SPDX-License-Identifier: MIT
/* The outputs of a launch, and the check that a later one has not overwritten them. */
#include "graph/graph.h"

int gmm_graph_output(struct gmm_graph *graph, const char *name, struct gmm_output *out)
{
	int ret = name && out ? graph_check(graph) : fail_null();
	const struct binding *binding;

	if (ret)
		return ret;
	binding = graph_find(graph, name);
	if (!binding)
		return fail(-ENOENT, "the graph has no binding \"%s\"", name);

	pthread_mutex_lock(&graph->lock);
	if (binding->launched)
		*out = (struct gmm_output){ graph->tensors[binding - graph->bindings],
					    binding->version };
	else
		ret = fail(-EINVAL, "no launch has written binding \"%s\" since it was bound",
			   name);
	pthread_mutex_unlock(&graph->lock);
	return ret;
}

int gmm_output_check(struct gmm *gmm, const struct gmm_output *output)
{
	struct gmm_storage_info info = { .size = sizeof(info) };
	int ret = output ? gmm_storage_query(gmm, output->tensor.id, &info) : fail_null();

	if (ret || info.version == output->version)
		return ret;
	return fail(-ESTALE,
		    "%s has been written since the launch that made this output; copy an "
		    "output, or bind another tensor, before the next launch",
		    name_of(gmm, output->tensor.id));
}
