// SPDX-License-Identifier: MIT
/* Reports the stale bindings that keep a graph from launching. */
#include <stdio.h>

#include "context/peers.h"
#include "graph/graph.h"

/* Leaves room in the message for one more binding and for the advice. */
#define REPORT_ROOM (ERROR_MAX - 2 * STORAGE_TEXT_MAX - 256)

bool graph_binding_is_outdated(const struct binding *binding)
{
	struct gmm_storage_info source = { .size = sizeof(source) };

	return binding->source &&
	       !gmm_storage_query(binding->graph->gmm, binding->source, &source) &&
	       source.version != binding->source_version;
}

struct stale_binding {
	struct gmm_casualty casualty;
	enum binding_kind kind;
	const char *description;
	gmm_id source; /* if it is outdated */
	gmm_id peer_id; /* another context's storage at its address, which cannot be bound */
};

static gmm_id peer_storage_at(struct gmm *gmm, const void *addr)
{
	struct gmm *peer;
	gmm_id id = 0;

	for_each_peer(peer, gmm)
		if (!id)
			pool_find_owner(peer, addr, 1, &id);
	return id;
}

static bool is_stale(struct gmm_graph *graph, size_t index, struct stale_binding *found)
{
	const struct binding *binding = &graph->bindings[index];
	struct gmm_casualty *c = &found->casualty;
	gmm_id id = graph->tensors[index].id;
	struct stale_info stale;
	uint64_t offset;

	if (binding->role == GMM_ROLE_SCRATCH || binding->dormant)
		return false;
	*found = (struct stale_binding){ { sizeof(*c), binding->name, .old_id = id,
					   .old_address = binding->addr },
					 binding->kind };
	if (!id)
		return true;
	if (gmm_check(graph->gmm, id) != -ESTALE) {
		c->fate = GMM_FATE_OUTDATED;
		found->source = binding->source;
		return graph_binding_is_outdated(binding);
	}

	/* Once it is set, it does not change until the binding does. */
	stale = with_lock(&graph->gmm->observer_lock, binding->stale);
	found->description = stale.description;
	c->fate = stale.reason == STALE_NONE ? STALE_FREED : stale.reason;
	c->label = stale.labels.label;
	c->origin = stale.labels.origin;
	if (!gmm_lookup(graph->gmm, binding->addr, &c->new_id, &offset))
		c->new_address = binding->addr - offset;
	else
		found->peer_id = peer_storage_at(graph->gmm, binding->addr);
	return true;
}

static void describe(struct gmm *gmm, const struct stale_binding *found)
{
	const struct gmm_casualty *c = &found->casualty;

	error_append("%s", error_length() ? "; " : "");
	if (found->kind == BINDING_REFERENCED)
		error_append("memory that %.200s points at ", c->name);
	else
		error_append("%sbinding \"%.200s\" ",
			     found->kind == BINDING_SLOT ? "the slot of " : "", c->name);
	if (!c->old_id) {
		error_append("is not bound");
		return;
	}
	if (found->source) {
		error_append("is a cached cast of %s, which has been written since (a cast inside "
			     "the capture would follow it)",
			     name_of(gmm, found->source));
		return;
	}
	error_append("is dead: %s, and its address %p ",
		     found->description ? found->description : storage_describe(gmm, c->old_id),
		     c->old_address);
	if (c->new_id)
		error_append("now holds %s", name_of(gmm, c->new_id));
	else if (found->peer_id)
		error_append("now holds another context's %s", name_of(gmm, found->peer_id));
	else
		error_append("holds no storage now");
}

static void call_back(struct gmm *gmm, struct stale_binding found, gmm_casualty_fn fn, void *arg)
{
	char text[ERROR_MAX];

	error_set("%s", "");
	describe(gmm, &found);
	snprintf(text, sizeof(text), "%s", gmm_last_error());
	found.casualty.text = text;
	fn(arg, &found.casualty);
}

int graph_report_stale(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg)
{
	struct stale_binding shown[8], found;
	size_t count = 0, i;
	bool needs_recapture = false;

	/* A query may overwrite the thread's error message, so all queries come first. */
	for (i = 0; i < graph->count; i++) {
		if (!is_stale(graph, i, &found))
			continue;
		needs_recapture |= found.kind != BINDING_NAMED;
		if (count++ < ARRAY_SIZE(shown))
			shown[count - 1] = found;
		if (fn)
			call_back(graph->gmm, found, fn, arg);
	}
	if (!count)
		return 0;

	error_set("%s", "");
	for (i = 0; i < min_u64(count, ARRAY_SIZE(shown)) && error_length() < REPORT_ROOM; i++)
		describe(graph->gmm, &shown[i]);
	if (i < count)
		error_append("; gmm_graph_check() lists %zu more", count - i);
	error_append(needs_recapture ? "; capture the graph again" : "; call gmm_graph_bind()");
	return -ESTALE;
}
