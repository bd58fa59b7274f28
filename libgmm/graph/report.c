// SPDX-License-Identifier: MIT
/* Says why a graph cannot launch. */
#include "graph/graph.h"

/* Leaves room in the message for one more binding and for the advice. */
#define REPORT_ROOM (ERROR_MAX - 2 * STORY_MAX - 256)

struct casualty {
	const struct binding *binding;
	gmm_id id, tenant;
};

static bool is_dead(struct gmm_graph *graph, size_t index, struct casualty *casualty)
{
	uint64_t offset;

	*casualty = (struct casualty){ &graph->bindings[index], graph->tensors[index].id };
	if (gmm_check(graph->gmm, casualty->id) != -ESTALE)
		return false;
	if (casualty->id)
		gmm_lookup(graph->gmm, casualty->binding->addr, &casualty->tenant, &offset);
	return true;
}

static void describe(struct gmm *gmm, const struct casualty *casualty)
{
	const struct binding *binding = casualty->binding;

	error_append("%sbinding \"%.200s\" ", error_length() ? "; " : "", binding->name);
	if (!casualty->id) {
		error_append("is not bound");
		return;
	}

	pthread_mutex_lock(&gmm->observer_lock);
	error_append("is dead: %s",
		     binding->epitaph ? binding->epitaph : story_of(gmm, casualty->id));
	pthread_mutex_unlock(&gmm->observer_lock);
	if (casualty->tenant)
		error_append(", and its address %p now holds %s", binding->addr,
			     name_of(gmm, casualty->tenant));
}

int graph_report(struct gmm_graph *graph)
{
	struct casualty shown[8], casualty;
	size_t count = 0, i;

	/* Asking overwrites the thread's message, so all the asking comes first. */
	for (i = 0; i < graph->count; i++)
		if (is_dead(graph, i, &casualty) && count++ < ARRAY_SIZE(shown))
			shown[count - 1] = casualty;

	error_set("%s", "");
	for (i = 0; i < min_u64(count, ARRAY_SIZE(shown)) && error_length() < REPORT_ROOM; i++)
		describe(graph->gmm, &shown[i]);
	if (i < count)
		error_append("; %zu more are dead or not bound", count - i);
	error_append("; call gmm_graph_bind()");
	return -ESTALE;
}
