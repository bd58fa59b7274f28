// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "graph/graph.h"
#include "storage/stream.h"
#include "tensor/tensor.h"

int graph_check(const struct gmm_graph *graph)
{
	return graph ? context_check(graph->gmm) : fail(-EINVAL, "the graph is NULL");
}

void gmm_graph_destroy(struct gmm_graph *graph)
{
	if (!graph || context_inherited(graph->gmm))
		return;

	pthread_mutex_lock(&graph->gmm->observer_lock);
	for (size_t i = 0; i < graph->count; i++) {
		struct storage *s = graph->bindings[i].observer.storage;

		storage_unobserve(&graph->bindings[i].observer);
		storage_let_go(s);
	}
	pthread_mutex_unlock(&graph->gmm->observer_lock);

	context_remove(graph->gmm, &graph->dependant);
	job_put(graph->job);
	ops_free(&graph->ops);
	for (size_t i = 0; i < graph->count; i++) {
		if (graph->bindings[i].own)
			gmm_free(graph->gmm, graph->bindings[i].own);
		free(graph->bindings[i].name);
		free(graph->bindings[i].epitaph);
	}
	free(graph->bindings);
	free(graph->by_name);
	free(graph->tensors);
	context_tidy(graph->gmm);
	free(graph);
}

static void destroy_dependant(struct dependant *dependant)
{
	gmm_graph_destroy(container_of(dependant, struct gmm_graph, dependant));
}

static void storage_changed(struct observer *observer, struct storage *s)
{
	struct binding *binding = container_of(observer, struct binding, observer);
	struct gmm_graph *graph = binding->graph;

	if (!observer->storage)
		binding->epitaph = strdup(story_of(graph->gmm, s->id));
	job_put(graph->job);
	graph->job = NULL;
}

static const struct observer_ops binding_ops = { .notify = storage_changed, .keeps = true };

static int by_name(const void *a, const void *b)
{
	return strcmp((*(struct binding *const *)a)->name, (*(struct binding *const *)b)->name);
}

struct binding *graph_find(const struct gmm_graph *graph, const char *name)
{
	struct binding wanted = { .name = (char *)name }, *key = &wanted, **found;

	found = bsearch(&key, graph->by_name, graph->count, sizeof(key), by_name);
	return found ? *found : NULL;
}

static int add_bindings(struct gmm_graph *graph, const struct gmm_list *list)
{
	graph->bindings = new_array(list->count, sizeof(*graph->bindings));
	graph->by_name = new_array(list->count, sizeof(*graph->by_name));
	graph->tensors = new_array(list->count, sizeof(*graph->tensors));
	if (!graph->bindings || !graph->by_name || !graph->tensors)
		return no_memory();

	for (size_t i = 0; i < list->count; i++) {
		struct binding *binding = &graph->bindings[graph->count++];
		int ret = tensor_extent(&list->tensors[i], &binding->extent);

		if (ret)
			return fail_in(ret, "binding \"%s\"", list->names[i]);
		binding->graph = graph;
		binding->observer.ops = &binding_ops;
		binding->name = strdup(list->names[i]);
		if (!binding->name)
			return no_memory();
		graph->by_name[i] = binding;
		graph->tensors[i] = list->tensors[i];
		graph->tensors[i].id = graph->tensors[i].offset = 0;
	}

	qsort(graph->by_name, graph->count, sizeof(*graph->by_name), by_name);
	for (size_t i = 1; i < graph->count; i++)
		if (!by_name(&graph->by_name[i - 1], &graph->by_name[i]))
			return fail(-EEXIST, "two bindings are named \"%s\"",
				    graph->by_name[i]->name);
	return 0;
}

int graph_create(struct gmm *gmm, const struct gmm_list *bindings, struct gmm_graph **out)
{
	struct gmm_graph *graph;
	int ret = list_check(bindings, true);

	if (ret)
		return ret;
	graph = calloc(1, sizeof(*graph));
	if (!graph)
		return no_memory();
	graph->gmm = gmm;
	graph->dependant.destroy = destroy_dependant;
	list_init(&graph->ops);
	pthread_mutex_init(&graph->lock, NULL);
	context_add(gmm, &graph->dependant);

	ret = add_bindings(graph, bindings);
	if (ret)
		gmm_graph_destroy(graph);
	else
		*out = graph;
	return ret;
}

int graph_add(struct gmm_graph *graph, struct op *op)
{
	list_add_tail(&op->link, &graph->ops);
	for (size_t i = 0; i < op->nr_operands; i++) {
		const struct operand *operand = &op->operands[i];
		struct binding *binding;

		if (operand->binding >= graph->count)
			return fail(-EINVAL, "there is no binding %zu", operand->binding);
		binding = &graph->bindings[operand->binding];
		if (operand->tensor.offset > binding->extent ||
		    operand->extent > binding->extent - operand->tensor.offset)
			return fail(-EINVAL, "an operand reaches outside binding \"%s\"",
				    binding->name);
		binding->written |= operand->write;
	}
	return 0;
}

/* The graph's job if that is fit to run, held. */
static struct job *current_job(struct gmm_graph *graph)
{
	struct job *job;

	pthread_mutex_lock(&graph->gmm->observer_lock);
	job = graph->job ? job_get(graph->job) : NULL;
	pthread_mutex_unlock(&graph->gmm->observer_lock);

	/*
	 * The module cannot push, so adopted bindings are asked for: one load
	 * while all is quiet.
	 */
	if (!job || !job_verify(job))
		return job;
	job_put(job);
	return NULL;
}

int gmm_graph_launch(struct gmm_graph *graph, struct gmm_stream *stream)
{
	int ret = graph_check(graph);
	struct job *job;

	if (!ret)
		ret = stream_check(stream);
	if (ret)
		return ret;
	if (stream->gmm != graph->gmm)
		return fail(-EINVAL, "the stream and the graph belong to different contexts");

	pthread_mutex_lock(&graph->lock);
	job = current_job(graph);
	if (!job)
		ret = graph_rebuild(graph, &job);
	if (!ret) {
		ret = stream_replay(stream, job);
		job_put(job);
	}
	pthread_mutex_unlock(&graph->lock);
	return ret ? fail_in(ret, "cannot launch the graph") : 0;
}

int gmm_graph_binding(struct gmm_graph *graph, size_t index, struct gmm_binding *theirs)
{
	struct gmm_binding info = {};
	int ret = graph_check(graph);

	if (ret)
		return ret;
	if (index >= graph->count)
		return fail(-ENOENT, "the graph has no binding %zu", index);

	info.name = graph->bindings[index].name;
	info.access = graph->bindings[index].written ? GMM_WRITE : GMM_READ;
	pthread_mutex_lock(&graph->lock);
	info.tensor = graph->tensors[index];
	pthread_mutex_unlock(&graph->lock);
	return info_write(theirs, &info);
}
