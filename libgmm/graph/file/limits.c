// SPDX-License-Identifier: MIT
/* The limits of a graph file. A save checks them too, so that what is saved can be loaded. */
#include <inttypes.h>

#include "graph/file/format.h"

#define GRAPH_JSON_MAX 100000000
#define EDGES_MAX (1 << 22)

static int check(const char *name, uint64_t count, const char *what, uint64_t limit, int err)
{
	if (count <= limit)
		return 0;
	return fail(err, "its \"%s\" has %" PRIu64 " %s; the limit is %" PRIu64, name, count, what,
		    limit);
}

int graph_file_check_size(const char *name, uint64_t size, int err)
{
	return check(name, size, "bytes", GRAPH_JSON_MAX, err);
}

/* An imported node is a list of its step and its edges. */
static uint64_t count_edges(const json_t *nodes)
{
	const json_t *node;
	uint64_t edges = 0;
	size_t i;

	json_array_foreach(nodes, i, node)
		edges += json_array_size(node) ? json_array_size(node) - 1 :
						 json_array_size(json_object_get(node, "after"));
	return edges;
}

int graph_file_check_counts(const char *name, const json_t *json, int err)
{
	static const struct {
		const char *key;
		uint64_t limit;
	} lists[] = { { "graphs", 1 << 16 }, { "bindings", 1 << 20 }, { "nodes", 1 << 20 } };

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
		if (check(name, json_array_size(json_object_get(json, lists[i].key)), lists[i].key,
			  lists[i].limit, err))
			return err;
	return check(name, count_edges(json_object_get(json, "nodes")), "edges", EDGES_MAX, err);
}
