// SPDX-License-Identifier: MIT
/* Says why a graph cannot launch. */
#include <stdio.h>
#include <string.h>

#include "graph/graph.h"
#include "context/peers.h"

/* Leaves room in the message for one more binding and for the advice. */
#define REPORT_ROOM (ERROR_MAX - 2 * STORAGE_TEXT_MAX - 256)

void epitaph_write(struct epitaph *epitaph, struct storage *s)
{
	epitaph->fate = s->stale;
	epitaph->notes.label = s->labels.label ? strdup(s->labels.label) : NULL;
	epitaph->notes.origin = s->labels.origin ? strdup(s->labels.origin) : NULL;
	epitaph->story = strdup(storage_describe(load_relaxed(&s->gmm), s->id));
}

void epitaph_erase(struct epitaph *epitaph)
{
	storage_labels_release(&epitaph->notes);
	free(epitaph->story);
	*epitaph = (struct epitaph){};
}

struct finding {
	struct gmm_casualty casualty;
	enum binding_kind kind;
	const char *story;
	gmm_id source; /* if it is outdated */
	gmm_id foreign; /* another context's storage at its address, which cannot be bound */
};

static gmm_id foreign_at(struct gmm *gmm, const void *addr)
{
	struct gmm *peer;
	gmm_id id = 0;

	for_each_peer(peer, gmm)
		if (!id)
			pool_find_owner(peer, addr, 1, &id);
	return id;
}

static bool is_dead(struct gmm_graph *graph, size_t index, struct finding *finding)
{
	const struct binding *binding = &graph->bindings[index];
	struct gmm_casualty *c = &finding->casualty;
	gmm_id id = graph->tensors[index].id;
	struct epitaph epitaph;
	uint64_t offset;

	if (binding->role == GMM_ROLE_SCRATCH || binding->dormant)
		return false;
	*finding = (struct finding){ { sizeof(*c), binding->name, .old_id = id,
				       .old_address = binding->addr },
				     binding->kind };
	if (!id)
		return true;
	if (gmm_check(graph->gmm, id) != -ESTALE) {
		c->fate = GMM_FATE_OUTDATED;
		finding->source = binding->source;
		return binding_is_outdated(binding);
	}

	/* Once written, it stays until the binding changes. */
	pthread_mutex_lock(&graph->gmm->observer_lock);
	epitaph = binding->epitaph;
	pthread_mutex_unlock(&graph->gmm->observer_lock);
	finding->story = epitaph.story;
	c->fate = epitaph.fate == STALE_NONE ? STALE_FREED : epitaph.fate;
	c->label = epitaph.notes.label;
	c->origin = epitaph.notes.origin;
	if (!gmm_lookup(graph->gmm, binding->addr, &c->new_id, &offset))
		c->new_address = binding->addr - offset;
	else
		finding->foreign = foreign_at(graph->gmm, binding->addr);
	return true;
}

static void describe(struct gmm *gmm, const struct finding *finding)
{
	const struct gmm_casualty *c = &finding->casualty;

	error_append("%s", error_length() ? "; " : "");
	if (finding->kind == BINDING_REACHED)
		error_append("memory that %.200s points at ", c->name);
	else
		error_append("%sbinding \"%.200s\" ",
			     finding->kind == BINDING_SLOT ? "the slot of " : "", c->name);
	if (!c->old_id) {
		error_append("is not bound");
		return;
	}
	if (finding->source) {
		error_append("is a cached cast of %s, which has been written since (a cast inside "
			     "the capture would follow it)",
			     name_of(gmm, finding->source));
		return;
	}
	error_append("is dead: %s, and its address %p ",
		     finding->story ? finding->story : storage_describe(gmm, c->old_id),
		     c->old_address);
	if (c->new_id)
		error_append("now holds %s", name_of(gmm, c->new_id));
	else if (finding->foreign)
		error_append("now holds another context's %s", name_of(gmm, finding->foreign));
	else
		error_append("holds no storage now");
}

static void tell(struct gmm *gmm, struct finding finding, gmm_casualty_fn fn, void *arg)
{
	char text[ERROR_MAX];

	error_set("%s", "");
	describe(gmm, &finding);
	snprintf(text, sizeof(text), "%s", gmm_last_error());
	finding.casualty.text = text;
	fn(arg, &finding.casualty);
}

int graph_report(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg)
{
	struct finding shown[8], finding;
	size_t count = 0, i;
	bool past_help = false;

	/* Asking overwrites the thread's message, so all the asking comes first. */
	for (i = 0; i < graph->count; i++) {
		if (!is_dead(graph, i, &finding))
			continue;
		past_help |= finding.kind != BINDING_NAMED;
		if (count++ < ARRAY_SIZE(shown))
			shown[count - 1] = finding;
		if (fn)
			tell(graph->gmm, finding, fn, arg);
	}
	if (!count)
		return 0;

	error_set("%s", "");
	for (i = 0; i < min_u64(count, ARRAY_SIZE(shown)) && error_length() < REPORT_ROOM; i++)
		describe(graph->gmm, &shown[i]);
	if (i < count)
		error_append("; gmm_graph_check() lists %zu more", count - i);
	error_append(past_help ? "; capture the graph again" : "; call gmm_graph_bind()");
	return -ESTALE;
}

int gmm_graph_check(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg)
{
	int ret = graph_check(graph);

	if (ret)
		return ret;
	pthread_mutex_lock(&graph->lock);
	ret = graph_report(graph, fn, arg);
	pthread_mutex_unlock(&graph->lock);
	return ret;
}
