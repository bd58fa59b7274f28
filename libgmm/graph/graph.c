// SPDX-License-Identifier: MIT
/* Creates, queries and destroys a graph. */
#include <inttypes.h>
#include <string.h>

#include "core/opts.h"
#include "graph/graph.h"
#include "graph/scratch_area.h"
#include "tensor/tensor.h"

int graph_check(const struct gmm_graph *graph)
{
	return graph ? context_check(graph->gmm) : fail(-EINVAL, "the graph is NULL");
}

const char *gmm_role_name(uint32_t role)
{
	static const char *const names[] = {
		[GMM_ROLE_INPUT] = "input",	[GMM_ROLE_OUTPUT] = "output",
		[GMM_ROLE_WEIGHT] = "weight",	[GMM_ROLE_STATE] = "state",
		[GMM_ROLE_SCRATCH] = "scratch",
	};

	return role < ARRAY_SIZE(names) ? names[role] : NULL;
}

void graph_stale_info_set(struct stale_info *stale, struct storage *s)
{
	stale->reason = s->stale;
	stale->labels.label = s->labels.label ? strdup(s->labels.label) : NULL;
	stale->labels.origin = s->labels.origin ? strdup(s->labels.origin) : NULL;
	stale->description = strdup(storage_describe(load_relaxed(&s->gmm), s->id));
}

void graph_stale_info_clear(struct stale_info *stale)
{
	storage_labels_release(&stale->labels);
	free(stale->description);
	*stale = (struct stale_info){};
}

static void unregister(struct gmm_graph *graph)
{
	struct gmm *gmm = graph->gmm;

	pthread_mutex_lock(&gmm->observer_lock);
	for (size_t i = 0; i < graph->count; i++) {
		struct storage *s = graph->bindings[i].observer.storage;

		storage_unobserve(&graph->bindings[i].observer);
		storage_user_detached(s);
	}
	pthread_mutex_unlock(&gmm->observer_lock);

	context_remove(gmm, &graph->child);
	job_put(graph->job);
	if (graph->replay.executable)
		gmm->device->queues->drop_executable(gmm->device, graph->replay.executable);
	graph->ops->destroy(graph);
	context_tidy(gmm);
}

void gmm_graph_destroy(struct gmm_graph *graph)
{
	if (!graph || (graph->gmm && context_inherited(graph->gmm)))
		return;
	if (graph->gmm)
		unregister(graph);

	for (size_t i = 0; i < graph->nodes.count; i++)
		op_free(graph->nodes.at[i]);
	for (size_t i = 0; i < graph->count; i++) {
		free(graph->bindings[i].name);
		graph_stale_info_clear(&graph->bindings[i].stale);
	}
	free(graph->nodes.at);
	free(graph->bindings);
	free(graph->by_name);
	free(graph->written.at);
	free(graph->tensors);
	free(graph->replay.nodes);
	free(graph);
}

static void destroy_child(struct context_child *child)
{
	gmm_graph_destroy(container_of(child, struct gmm_graph, child));
}

int graph_alloc(size_t max_bindings, struct gmm_graph **out)
{
	struct gmm_graph *graph = calloc(1, sizeof(*graph));

	if (!graph)
		return no_memory();
	pthread_mutex_init(&graph->lock, NULL);
	list_init(&graph->results);
	*out = graph;

	graph->bindings = new_array(max_bindings, sizeof(*graph->bindings));
	graph->by_name = new_array(max_bindings, sizeof(struct binding *));
	graph->tensors = new_array(max_bindings, sizeof(*graph->tensors));
	return graph->bindings && graph->by_name && graph->tensors ? 0 : no_memory();
}

void graph_register(struct gmm_graph *graph, struct gmm *gmm, const struct graph_ops *ops)
{
	graph->gmm = gmm;
	graph->ops = ops;
	context_add(gmm, &graph->child, destroy_child);
}

static void storage_changed(struct observer *observer, struct storage *s)
{
	struct binding *binding = container_of(observer, struct binding, observer);
	struct gmm_graph *graph = binding->graph;

	if (!observer->storage)
		graph_stale_info_set(&binding->stale, s);
	job_put(graph->job);
	graph->job = NULL;
}

static const struct observer_ops binding_ops = { .notify = storage_changed, .is_user = true };

int graph_add_binding(struct gmm_graph *graph, const char *name, const struct gmm_tensor *tensor,
		      uint32_t role, enum gmm_place place)
{
	size_t index = graph->count++;
	struct binding *binding = &graph->bindings[index];

	*binding = (struct binding){ graph, strdup(name), .role = role, .place = place,
				     .observer.ops = &binding_ops };
	list_init(&binding->link);
	graph->by_name[index] = binding;
	graph->tensors[index] = *tensor;
	graph->tensors[index].id = graph->tensors[index].offset = 0;
	return binding->name ? tensor_extent(tensor, &binding->extent) : no_memory();
}

static int by_name(const void *a, const void *b)
{
	return strcmp((*(struct binding *const *)a)->name, (*(struct binding *const *)b)->name);
}

int graph_sort_names(struct gmm_graph *graph)
{
	graph->nr_named = graph->count;
	qsort(graph->by_name, graph->count, sizeof(struct binding *), by_name);
	for (size_t i = 1; i < graph->count; i++)
		if (!by_name(&graph->by_name[i - 1], &graph->by_name[i]))
			return fail(-EEXIST, "two bindings are named \"%s\"",
				    graph->by_name[i]->name);
	return 0;
}

struct binding *graph_find(const struct gmm_graph *graph, const char *name)
{
	struct binding wanted = { .name = (char *)name }, *key = &wanted, **found;

	found = bsearch(&key, graph->by_name, graph->nr_named, sizeof(struct binding *), by_name);
	return found ? *found : NULL;
}

int graph_check_binding(const char *name, uint32_t role)
{
	if (role >= GMM_ROLE_SCRATCH)
		return fail(-EINVAL, "%u is not a role that a caller can assign", role);
	if (!strncmp(name, "gmm.", strlen("gmm.")))
		return fail(-EINVAL, "names that start with \"gmm.\" are reserved for the library");
	return 0;
}

int graph_check_writable(const struct binding *binding)
{
	if (binding->role == GMM_ROLE_INPUT || binding->role == GMM_ROLE_WEIGHT)
		return fail(-EINVAL, "the graph writes its %s \"%s\"; make that state or an output",
			    gmm_role_name(binding->role), binding->name);
	return 0;
}

static int add_operand(struct gmm_graph *graph, const struct operand *operand)
{
	struct binding *binding = &graph->bindings[operand->binding];

	if (operand->tensor.offset > binding->extent ||
	    operand->extent > binding->extent - operand->tensor.offset)
		return fail(-EINVAL, "%s at offset %" PRId64 " is outside binding \"%s\"",
			    layout_of(&operand->tensor), (int64_t)operand->tensor.offset,
			    binding->name);
	if (operand->write && graph_check_writable(binding))
		return -EINVAL;
	binding->written |= operand->write;
	binding->read_first |= !binding->written;
	return 0;
}

int graph_add_op(struct gmm_graph *graph, struct op *op)
{
	int ret = vec_push(&graph->nodes, op);

	if (ret) {
		op_free(op);
		return ret;
	}
	for (size_t i = 0; i < op->nr_operands && !ret; i++)
		ret = add_operand(graph, &op->operands[i]);
	return ret;
}

static int finish_binding(struct gmm_graph *graph, struct binding *binding,
			  struct gmm_scratch_area *area)
{
	bool written = binding->written && binding->kind != BINDING_SLOT;
	int ret = written ? vec_push(&graph->written, binding) : 0;

	if (binding->role == GMM_ROLE_AUTO && !binding->written)
		binding->role = GMM_ROLE_INPUT;
	else if (binding->role == GMM_ROLE_AUTO)
		binding->role = binding->read_first ? GMM_ROLE_STATE : GMM_ROLE_OUTPUT;
	if (ret || binding->role != GMM_ROLE_SCRATCH)
		return ret;
	if (!graph->area)
		ret = scratch_area_get(graph->gmm, area, &graph->area);
	if (ret)
		return ret;
	graph->order = &graph->area->order;
	scratch_area_expect(graph->area, binding->place, binding->extent);
	return 0;
}

int graph_finish(struct gmm_graph *graph, struct gmm_scratch_area *area)
{
	struct replay *replay = &graph->replay;
	int ret = 0;

	if (area && area->gmm != graph->gmm)
		return fail(-EINVAL, "the scratch area belongs to another context");
	replay->nodes = new_array(graph->nodes.count, sizeof(*replay->nodes));
	if (!replay->nodes)
		return no_memory();
	for (; replay->nr_nodes < graph->nodes.count; replay->nr_nodes++) {
		const struct op *op = graph->nodes.at[replay->nr_nodes];

		replay->nodes[replay->nr_nodes] =
			(struct replay_node){ 0, op->after, op->nr_after };
	}
	for (size_t i = 0; i < graph->count && !ret; i++)
		ret = finish_binding(graph, &graph->bindings[i], area);
	return ret;
}

void graph_lock(struct gmm_graph *graph)
{
	pthread_mutex_lock(&graph->lock);
	if (graph->order)
		pthread_mutex_lock(&graph->order->lock);
}

void graph_unlock(struct gmm_graph *graph)
{
	if (graph->order)
		pthread_mutex_unlock(&graph->order->lock);
	pthread_mutex_unlock(&graph->lock);
}

int gmm_graph_binding(struct gmm_graph *graph, size_t index, struct gmm_binding *theirs)
{
	struct gmm_binding info = {};
	const struct binding *binding;
	int ret = graph_check(graph);

	if (ret)
		return ret;
	if (index >= graph->nr_named)
		return fail(-ENOENT, "the graph has no binding %zu", index);

	binding = &graph->bindings[index];
	info.name = binding->name;
	info.access = binding->written ? GMM_WRITE : GMM_READ;
	info.role = binding->role;
	info.place = binding->place;
	pthread_mutex_lock(&graph->lock);
	info.tensor = graph->tensors[index];
	if (has_slot(graph, index))
		info.slot = graph->tensors[slot_index(graph, index)];
	pthread_mutex_unlock(&graph->lock);
	return info_write(theirs, &info);
}

int gmm_graph_query(struct gmm_graph *graph, struct gmm_graph_info *theirs)
{
	struct gmm_graph_info info = {};
	int ret = graph_check(graph);

	if (ret)
		return ret;
	graph->ops->count(graph, &info);
	info.bindings = graph->nr_named;
	for (size_t i = 0; i < graph->count; i++)
		if (graph->bindings[i].role == GMM_ROLE_SCRATCH)
			info.scratch_bytes += graph->bindings[i].extent;
	info.scratch_peak = graph->scratch_peak;

	pthread_mutex_lock(&graph->lock);
	info.launches = graph->launches;
	info.instantiations = graph->replay.instantiations;
	info.updates = graph->replay.updates;
	pthread_mutex_unlock(&graph->lock);
	return info_write(theirs, &info);
}
