// SPDX-License-Identifier: MIT
/*
 * Binding is all or nothing: a job is built for the proposed tensors, which
 * tries every rule, and only then does the graph change.
 */
#include <string.h>

#include "core/opts.h"
#include "graph/scratch_area.h"
#include "graph/import/import.h"
#include "pool/reclaim.h"
#include "stream/stream.h"
#include "tensor/cast_cache.h"
#include "tensor/tensor.h"

static void proposal_release(struct proposal *p)
{
	job_put(p->job);
	free(p->tensors);
	free(p->targets);
}

static int proposal_init(struct proposal *p, struct gmm_graph *graph)
{
	*p = (struct proposal){ graph, .complete = true };
	p->tensors = new_array(graph->count, sizeof(*p->tensors));
	p->targets = new_array(graph->count, sizeof(*p->targets));
	if (!p->tensors || !p->targets)
		return no_memory();
	for (size_t i = 0; i < graph->count; i++) {
		p->tensors[i] = graph->tensors[i];
		p->targets[i].binding = &graph->bindings[i];
	}
	return job_create(graph->gmm, NULL, &p->job);
}

static int propose(struct proposal *p, const char *name, const struct gmm_tensor *tensor,
		   uint32_t flags)
{
	struct binding *binding = graph_find(p->graph, name);
	uint64_t extent;
	size_t index;
	int ret;

	if (!binding || binding->role == GMM_ROLE_SCRATCH)
		return flags & GMM_BIND_IGNORE_EXTRA ? 0 :
						       fail(-ENOENT, "the graph has none so named");
	index = binding - p->graph->bindings;
	if (p->targets[index].changed)
		return fail(-EEXIST, "the list names it twice");
	ret = tensor_extent(tensor, &extent);
	if (ret)
		return ret;
	if (!tensor_same_layout(tensor, &p->tensors[index]))
		return fail(-EINVAL, "it takes %s, not %s", layout_of(&p->tensors[index]),
			    layout_of(tensor));
	p->tensors[index] = *tensor;
	p->targets[index].changed = true;
	return 0;
}

static bool is_scratch(const struct target *target)
{
	return target->binding->role == GMM_ROLE_SCRATCH;
}

int proposal_hold(struct proposal *p, size_t index)
{
	struct target *target = &p->targets[index];
	int ret = job_hold(p->job, p->tensors[index].id, p->tensors[index].offset,
			   target->binding->extent, &target->spot);

	return ret || !target->binding->written ? ret :
						  storage_check_writable(target->spot.storage);
}

/* A binding that is left alone may be dead: the caller can mend them one at a time. */
static int hold_targets(struct proposal *p)
{
	for (size_t i = 0; i < p->graph->count; i++) {
		struct target *target = &p->targets[i];
		int ret = is_scratch(target) || target->binding->kind == BINDING_SLOT ?
				  0 :
				  proposal_hold(p, i);

		if (ret == -ESTALE && !target->changed)
			p->complete = false;
		else if (ret)
			return fail_in(ret, "binding \"%s\"", target->binding->name);
	}
	return p->graph->import ? import_hold_slots(p) : 0;
}

/* Only a graph that can run takes memory for it. */
static int hold_scratch(struct proposal *p)
{
	int ret = 0;

	for (size_t i = 0; p->complete && i < p->graph->count && !ret; i++) {
		struct target *target = &p->targets[i];

		if (!is_scratch(target))
			continue;
		target->changed = true;
		ret = area_provide(p->graph->area, target->binding->place, target->binding->extent,
				   &p->tensors[i].id);
		if (!ret)
			ret = proposal_hold(p, i);
	}
	return ret;
}

static uintptr_t start_of(const struct target *target)
{
	return (uintptr_t)target->spot.addr;
}

static uintptr_t end_of(const struct target *target)
{
	return start_of(target) + target->binding->extent;
}

static int by_address(const void *a, const void *b)
{
	return compare(start_of(a), start_of(b));
}

static const char *as_captured(const struct target *target)
{
	return target->binding->kind == BINDING_SLOT ? " as it was captured" : "";
}

/* By address rather than by id, since adoptions can give the same bytes two ids. */
static int check_overlaps(const struct proposal *p)
{
	const struct target *furthest = NULL, *furthest_written = NULL;
	size_t count = p->graph->count;
	struct target *sorted = new_array(count, sizeof(*sorted));
	int ret = 0;

	if (!sorted)
		return no_memory();
	memcpy(sorted, p->targets, count * sizeof(*sorted));
	qsort(sorted, count, sizeof(*sorted), by_address);

	for (const struct target *t = sorted; t < sorted + count && !ret; t++) {
		const struct target *rival = t->binding->written ? furthest : furthest_written;

		if (!t->spot.storage || !t->binding->extent || t->binding->kind == BINDING_REACHED)
			continue;
		if (rival && end_of(rival) > start_of(t))
			ret = fail(
				-EINVAL,
				"bindings \"%s\"%s and \"%s\"%s overlap, and the graph writes there",
				rival->binding->name, as_captured(rival), t->binding->name,
				as_captured(t));
		if (!furthest || end_of(t) > end_of(furthest))
			furthest = t;
		if (t->binding->written)
			furthest_written = t;
	}
	free(sorted);
	return ret;
}

static bool can_resolve(const struct proposal *p, const struct op *op)
{
	for (size_t i = 0; i < op->nr_operands; i++)
		if (!p->targets[op->operands[i].binding].spot.storage)
			return false;
	return true;
}

static int note_written(struct job *job, const struct target *t)
{
	return vec_push(&job->written, (struct written){ t->spot.storage, start_of(t), end_of(t) });
}

/* A launch visits each binding once, however many operands lie in it. */
static int add_ops(struct proposal *p)
{
	struct gmm_graph *graph = p->graph;
	struct job *job = p->job;
	size_t tracked = job->tracked.count, asked = job->driver_checked.count;
	int ret = graph->import ? import_add_commands(p) : 0;

	for (size_t i = 0; i < graph->ops.count && !ret; i++) {
		if (can_resolve(p, graph->ops.at[i]))
			ret = job_add(job, graph->ops.at[i], p->tensors);
		if (ret)
			error_prefix("node %zu, a %s", i, op_name(graph->ops.at[i]->kind));
		graph->replay.nodes[i].end = job->commands.count;
	}

	job->tracked.count = tracked;
	job->driver_checked.count = asked;
	job->written.count = 0;
	for (size_t i = 0; i < graph->written.count && !ret; i++)
		ret = note_written(job, &p->targets[graph->written.at[i] - graph->bindings]);
	for (size_t i = graph->nr_visible; i < graph->count && !ret; i++)
		if (graph->bindings[i].kind == BINDING_SLOT && p->targets[i].spot.storage)
			ret = note_written(job, &p->targets[i]);
	return ret;
}

/* From here on the graph's old job must not be launched; if this fails, it is built again. */
static int seal(struct proposal *p)
{
	struct gmm_graph *graph = p->graph;
	struct job *old;

	pthread_mutex_lock(&graph->gmm->observer_lock);
	old = graph->job;
	graph->job = NULL;
	pthread_mutex_unlock(&graph->gmm->observer_lock);
	job_put(old);

	p->job->batch.replay = &graph->replay;
	return p->complete ? with_device_reclaim(graph->gmm, job_seal(p->job)) : 0;
}

static int build(struct proposal *p)
{
	return hold_targets(p) ?: hold_scratch(p) ?: check_overlaps(p) ?: add_ops(p) ?: seal(p);
}

static void note_source(struct binding *binding)
{
	const struct storage *s = binding->observer.storage;
	const struct cast_key *recipe = s ? cast_cache_key_of(s) : NULL;

	list_del(&binding->link);
	binding->source = recipe ? recipe->source.id : 0;
	if (!recipe)
		return;
	binding->source_version = recipe->version;
	list_add(&binding->link, &binding->graph->results);
}

static void rebind(struct target *target, gmm_id id)
{
	struct binding *binding = target->binding;

	target->left = binding->observer.storage;
	storage_unobserve(&binding->observer);
	epitaph_erase(&binding->epitaph);
	binding->launched &=
		target->left == target->spot.storage && binding->addr == target->spot.addr;
	binding->addr = target->spot.addr;
	if (!storage_observe(target->spot.storage, id, &binding->observer))
		epitaph_write(&binding->epitaph, target->spot.storage);
	note_source(binding);
}

int graph_attach(struct gmm_graph *graph, size_t index, const struct gmm_tensor *tensor)
{
	struct target target = { &graph->bindings[index] };
	int ret = storage_get(graph->gmm, tensor->id, &target.spot.storage);

	if (ret)
		return ret;
	target.spot.addr = target.spot.storage->addr + tensor->offset;
	graph->tensors[index] = *tensor;
	pthread_mutex_lock(&graph->gmm->observer_lock);
	rebind(&target, tensor->id);
	pthread_mutex_unlock(&graph->gmm->observer_lock);
	storage_put(target.spot.storage);
	return 0;
}

void graph_unbind(struct gmm_graph *graph, size_t index)
{
	struct binding *binding = &graph->bindings[index];
	struct storage *left;

	pthread_mutex_lock(&graph->lock);
	pthread_mutex_lock(&graph->gmm->observer_lock);
	left = binding->observer.storage;
	storage_unobserve(&binding->observer);
	storage_user_detached(left);
	note_source(binding);
	binding->launched = false;
	binding->addr = NULL;
	graph->tensors[index].id = graph->tensors[index].offset = 0;
	job_put(graph->job);
	graph->job = NULL;
	pthread_mutex_unlock(&graph->gmm->observer_lock);
	pthread_mutex_unlock(&graph->lock);
}

/* Cannot fail. A storage that has died since it was held leaves its binding dead. */
static void commit(struct proposal *p)
{
	struct gmm_graph *graph = p->graph;
	bool alive = p->complete;

	pthread_mutex_lock(&graph->gmm->observer_lock);
	for (size_t i = 0; i < graph->count; i++) {
		if (p->targets[i].changed) {
			graph->tensors[i] = p->tensors[i];
			rebind(&p->targets[i], p->tensors[i].id);
		}
		graph->bindings[i].dormant = p->targets[i].dormant;
		alive = alive && (graph->bindings[i].observer.storage || p->targets[i].dormant);
	}
	/* Only now, since what one binding has left another may have taken. */
	for (size_t i = 0; i < graph->count; i++)
		storage_user_detached(p->targets[i].left);
	graph->job = alive ? job_get(p->job) : NULL;
	pthread_mutex_unlock(&graph->gmm->observer_lock);
}

int graph_rebuild(struct gmm_graph *graph, struct job **out)
{
	struct proposal p;
	int ret = proposal_init(&p, graph);

	/* A finished launch may still hold the registration that is to be renewed. */
	stream_poll_all(graph->gmm);
	if (!ret)
		ret = build(&p);
	/* A slot that is dead may be needed only now, and then it is to be reported. */
	for (size_t i = graph->nr_visible; !ret && i < graph->count; i++)
		graph->bindings[i].dormant = p.targets[i].dormant;
	if (ret == -ESTALE || (!ret && !p.complete))
		ret = graph_report(graph, NULL, NULL) ?: fail(-ESTALE, "its scratch was freed");
	if (!ret) {
		commit(&p);
		*out = job_get(p.job);
	}
	proposal_release(&p);
	return ret;
}

static uint32_t how_bound(const struct gmm_graph *graph, const char *name)
{
	const struct binding *binding = graph_find(graph, name);

	if (!binding || binding->role == GMM_ROLE_SCRATCH)
		return GMM_BOUND_NOT;
	if (graph->import && !graph->bindings[slot_index(graph, binding - graph->bindings)].dormant)
		return GMM_BOUND_BY_COPY;
	return GMM_BOUND_IN_PLACE;
}

int gmm_graph_bind(struct gmm_graph *graph, const struct gmm_list *list,
		   const struct gmm_bind_opts *theirs)
{
	struct gmm_bind_opts opts = {};
	int ret = graph_check(graph);
	struct proposal p;

	if (!ret)
		ret = opts_read(&opts, theirs);
	if (!ret)
		ret = check_flags(opts.flags, GMM_BIND_IGNORE_EXTRA) ?:
								       check_flags(opts.reserved, 0);
	if (!ret)
		ret = tensor_list_check(list, true);
	if (ret)
		return ret;

	graph_lock(graph);
	ret = proposal_init(&p, graph);
	for (size_t i = 0; i < list->count && !ret; i++) {
		ret = propose(&p, list->names[i], &list->tensors[i], opts.flags);
		if (ret)
			error_prefix("binding \"%s\"", list->names[i]);
	}
	if (!ret)
		ret = build(&p);
	if (!ret)
		commit(&p);
	for (size_t i = 0; opts.how && !ret && i < list->count; i++)
		opts.how[i] = how_bound(graph, list->names[i]);
	proposal_release(&p);
	graph_unlock(graph);
	context_tidy(graph->gmm);
	return ret;
}
