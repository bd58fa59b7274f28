// SPDX-License-Identifier: MIT
/*
 * Binding is all or nothing. A job is first built for the new tensors, which checks every rule, and
 * only then does the graph change.
 */
#include <string.h>

#include "pool/reclaim.h"
#include "core/opts.h"
#include "graph/graph.h"
#include "stream/stream.h"
#include "tensor/cast_cache.h"
#include "tensor/tensor.h"

static void txn_release(struct bind_txn *txn)
{
	job_put(txn->job);
	free(txn->tensors);
	free(txn->pending);
}

static int txn_init(struct bind_txn *txn, struct gmm_graph *graph)
{
	*txn = (struct bind_txn){ graph, .complete = true };
	txn->tensors = new_array(graph->count, sizeof(*txn->tensors));
	txn->pending = new_array(graph->count, sizeof(*txn->pending));
	if (!txn->tensors || !txn->pending)
		return no_memory();
	for (size_t i = 0; i < graph->count; i++) {
		txn->tensors[i] = graph->tensors[i];
		txn->pending[i].binding = &graph->bindings[i];
	}
	return job_create(graph->gmm, NULL, &txn->job);
}

static int txn_set(struct bind_txn *txn, const char *name, const struct gmm_tensor *tensor,
		   uint32_t flags)
{
	struct binding *binding = graph_find(txn->graph, name);
	uint64_t extent;
	size_t index;
	int ret;

	if (!binding || binding->role == GMM_ROLE_SCRATCH)
		return flags & GMM_BIND_IGNORE_EXTRA ?
			       0 :
			       fail(-ENOENT, "the graph has no such binding");
	index = binding - txn->graph->bindings;
	if (txn->pending[index].changed)
		return fail(-EEXIST, "the list names it twice");
	ret = tensor_extent(tensor, &extent);
	if (ret)
		return ret;
	if (!tensor_same_layout(tensor, &txn->tensors[index]))
		return fail(-EINVAL, "it takes %s, not %s", layout_of(&txn->tensors[index]),
			    layout_of(tensor));
	txn->tensors[index] = *tensor;
	txn->pending[index].changed = true;
	return 0;
}

int graph_txn_hold(struct bind_txn *txn, size_t index)
{
	struct pending_binding *pending = &txn->pending[index];
	int ret = job_hold(txn->job, txn->tensors[index].id, txn->tensors[index].offset,
			   pending->binding->extent, &pending->held);

	if (ret || !pending->binding->written)
		return ret;
	return storage_check_writable(pending->held.storage);
}

/* A binding that is not being changed may be dead, so that the caller can fix one at a time. */
static int hold_bindings(struct bind_txn *txn)
{
	for (size_t i = 0; i < txn->graph->count; i++) {
		const struct binding *binding = &txn->graph->bindings[i];
		int ret;

		if (binding->role == GMM_ROLE_SCRATCH || binding->kind == BINDING_SLOT)
			continue;
		ret = graph_txn_hold(txn, i);
		if (ret == -ESTALE && !txn->pending[i].changed)
			txn->complete = false;
		else if (ret)
			return fail_in(ret, "binding \"%s\"", binding->name);
	}
	return txn->graph->ops->hold(txn);
}

static uintptr_t start_of(const struct pending_binding *pending)
{
	return (uintptr_t)pending->held.addr;
}

static uintptr_t end_of(const struct pending_binding *pending)
{
	return start_of(pending) + pending->binding->extent;
}

static int by_address(const void *a, const void *b)
{
	return compare(start_of(a), start_of(b));
}

static const char *as_captured(const struct pending_binding *pending)
{
	return pending->binding->kind == BINDING_SLOT ? " as it was captured" : "";
}

/* Compares addresses and not ids, since adoptions can give the same bytes two ids. */
static int check_overlaps(const struct bind_txn *txn)
{
	const struct pending_binding *furthest = NULL, *furthest_written = NULL;
	size_t count = txn->graph->count;
	struct pending_binding *sorted = new_array(count, sizeof(*sorted));
	int ret = 0;

	if (!sorted)
		return no_memory();
	memcpy(sorted, txn->pending, count * sizeof(*sorted));
	qsort(sorted, count, sizeof(*sorted), by_address);

	for (const struct pending_binding *b = sorted; b < sorted + count && !ret; b++) {
		const struct pending_binding *earlier =
			b->binding->written ? furthest : furthest_written;

		if (!b->held.storage || !b->binding->extent ||
		    b->binding->kind == BINDING_REFERENCED)
			continue;
		if (earlier && end_of(earlier) > start_of(b))
			ret = fail(
				-EINVAL,
				"bindings \"%s\"%s and \"%s\"%s overlap, and the graph writes there",
				earlier->binding->name, as_captured(earlier), b->binding->name,
				as_captured(b));
		if (!furthest || end_of(b) > end_of(furthest))
			furthest = b;
		if (b->binding->written)
			furthest_written = b;
	}
	free(sorted);
	return ret;
}

static int add_written(struct job *job, const struct pending_binding *b)
{
	return vec_push(&job->written, (struct written){ b->held.storage, start_of(b), end_of(b) });
}

static int add_read(struct job *job, const struct pending_binding *b)
{
	if (!b->held.storage || b->binding->kind != BINDING_NAMED ||
	    b->binding->role == GMM_ROLE_SCRATCH ||
	    (b->binding->role == GMM_ROLE_OUTPUT && !b->binding->read_first))
		return 0;
	return job_add_read(job, b->held.storage, start_of(b), b->binding->extent, false);
}

/* Lists each binding once in the job, however many operands it has, to keep a launch short. */
static int add_commands(struct bind_txn *txn)
{
	struct gmm_graph *graph = txn->graph;
	struct job *job = txn->job;
	size_t tracked = job->tracked.count, checked = job->driver_checked.count;
	int ret = graph->ops->add_commands(txn);

	job->tracked.count = tracked;
	job->driver_checked.count = checked;
	job->written.count = 0;
	for (size_t i = 0; i < graph->written.count && !ret; i++)
		ret = add_written(job, &txn->pending[graph->written.at[i] - graph->bindings]);
	for (size_t i = graph->nr_named; i < graph->count && !ret; i++)
		if (graph->bindings[i].kind == BINDING_SLOT && txn->pending[i].held.storage)
			ret = add_written(job, &txn->pending[i]);
	for (size_t i = 0; i < graph->count && !ret; i++)
		ret = add_read(job, &txn->pending[i]);
	return ret;
}

/* Drops the old job, which must not be launched from here on. After a failure it is rebuilt. */
static int seal(struct bind_txn *txn)
{
	struct gmm_graph *graph = txn->graph;
	struct job *old;

	pthread_mutex_lock(&graph->gmm->observer_lock);
	old = graph->job;
	graph->job = NULL;
	pthread_mutex_unlock(&graph->gmm->observer_lock);
	job_put(old);

	txn->job->batch.replay = &graph->replay;
	return txn->complete ? with_device_reclaim(graph->gmm, job_seal(txn->job)) : 0;
}

static int build(struct bind_txn *txn)
{
	return hold_bindings(txn) ?: check_overlaps(txn) ?: add_commands(txn) ?: seal(txn);
}

static void track_cast_source(struct binding *binding)
{
	const struct storage *s = binding->observer.storage;
	const struct cast_key *key = s ? cast_cache_key_of(s) : NULL;

	list_del(&binding->link);
	binding->source = key ? key->source.id : 0;
	if (!key)
		return;
	binding->source_version = key->version;
	list_add(&binding->link, &binding->graph->results);
}

static void rebind(struct pending_binding *pending, gmm_id id)
{
	struct binding *binding = pending->binding;

	pending->replaced = binding->observer.storage;
	storage_unobserve(&binding->observer);
	graph_stale_info_clear(&binding->stale);
	binding->launched &=
		pending->replaced == pending->held.storage && binding->addr == pending->held.addr;
	binding->addr = pending->held.addr;
	binding->graph->in_arena |= !!unwritten_arena_of(pending->held.storage);
	if (!storage_observe(pending->held.storage, id, &binding->observer))
		graph_stale_info_set(&binding->stale, pending->held.storage);
	track_cast_source(binding);
}

int graph_bind_hidden(struct gmm_graph *graph, size_t index, const struct gmm_tensor *tensor)
{
	struct pending_binding pending = { &graph->bindings[index] };
	int ret = storage_get(graph->gmm, tensor->id, &pending.held.storage);

	if (ret)
		return ret;
	pending.held.addr = pending.held.storage->addr + tensor->offset;
	graph->tensors[index] = *tensor;
	pthread_mutex_lock(&graph->gmm->observer_lock);
	rebind(&pending, tensor->id);
	pthread_mutex_unlock(&graph->gmm->observer_lock);
	storage_put(pending.held.storage);
	return 0;
}

void graph_unbind(struct gmm_graph *graph, size_t index)
{
	struct binding *binding = &graph->bindings[index];
	struct storage *replaced;

	pthread_mutex_lock(&graph->lock);
	pthread_mutex_lock(&graph->gmm->observer_lock);
	replaced = binding->observer.storage;
	storage_unobserve(&binding->observer);
	storage_user_detached(replaced);
	track_cast_source(binding);
	binding->launched = false;
	binding->addr = NULL;
	graph->tensors[index].id = graph->tensors[index].offset = 0;
	job_put(graph->job);
	graph->job = NULL;
	pthread_mutex_unlock(&graph->gmm->observer_lock);
	pthread_mutex_unlock(&graph->lock);
}

/* Cannot fail. If a storage has died since the job took its hold, its binding is left dead. */
static void commit(struct bind_txn *txn)
{
	struct gmm_graph *graph = txn->graph;
	bool alive = txn->complete;

	pthread_mutex_lock(&graph->gmm->observer_lock);
	for (size_t i = 0; i < graph->count; i++) {
		if (txn->pending[i].changed) {
			graph->tensors[i] = txn->tensors[i];
			rebind(&txn->pending[i], txn->tensors[i].id);
		}
		graph->bindings[i].dormant = txn->pending[i].dormant;
		alive = alive && (graph->bindings[i].observer.storage || txn->pending[i].dormant);
	}
	/* Released last, since one binding may have taken the storage that another has left. */
	for (size_t i = 0; i < graph->count; i++)
		storage_user_detached(txn->pending[i].replaced);
	graph->job = alive ? job_get(txn->job) : NULL;
	pthread_mutex_unlock(&graph->gmm->observer_lock);
}

int graph_rebuild(struct gmm_graph *graph, struct job **out)
{
	struct bind_txn txn;
	int ret = txn_init(&txn, graph);

	/* A finished launch may still hold the registration that has to be renewed. */
	stream_poll_all(graph->gmm);
	if (!ret)
		ret = build(&txn);
	/* A dead slot may have become necessary only now, and must then be reported. */
	for (size_t i = graph->nr_named; !ret && i < graph->count; i++)
		graph->bindings[i].dormant = txn.pending[i].dormant;
	if (ret == -ESTALE || (!ret && !txn.complete))
		ret = graph_report_stale(graph, NULL, NULL) ?:
							      fail(-ESTALE, "its scratch was freed");
	if (!ret) {
		commit(&txn);
		*out = job_get(txn.job);
	}
	txn_release(&txn);
	return ret;
}

static uint32_t how_bound(const struct gmm_graph *graph, const char *name)
{
	const struct binding *binding = graph_find(graph, name);
	size_t index;

	if (!binding || binding->role == GMM_ROLE_SCRATCH)
		return GMM_BOUND_NOT;
	index = binding - graph->bindings;
	if (has_slot(graph, index) && !graph->bindings[slot_index(graph, index)].dormant)
		return GMM_BOUND_BY_COPY;
	return GMM_BOUND_IN_PLACE;
}

int gmm_graph_bind(struct gmm_graph *graph, const struct gmm_list *list,
		   const struct gmm_bind_opts *theirs)
{
	struct gmm_bind_opts opts = {};
	int ret = graph_check(graph);
	struct bind_txn txn;

	if (!ret)
		ret = opts_read(&opts, theirs);
	if (!ret)
		ret = check_flags(opts.flags, GMM_BIND_IGNORE_EXTRA);
	if (!ret)
		ret = check_flags(opts.reserved, 0) ?: tensor_list_check(list, true);
	if (ret)
		return ret;

	graph_lock(graph);
	ret = txn_init(&txn, graph);
	for (size_t i = 0; i < list->count && !ret; i++) {
		ret = txn_set(&txn, list->names[i], &list->tensors[i], opts.flags);
		if (ret)
			error_prefix("binding \"%s\"", list->names[i]);
	}
	if (!ret)
		ret = build(&txn);
	if (!ret)
		commit(&txn);
	for (size_t i = 0; opts.how && !ret && i < list->count; i++)
		opts.how[i] = how_bound(graph, list->names[i]);
	txn_release(&txn);
	graph_unlock(graph);
	context_tidy(graph->gmm);
	return ret;
}
