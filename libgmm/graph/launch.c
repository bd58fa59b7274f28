// SPDX-License-Identifier: MIT
/* Launches a graph, and tracks which launch wrote each output. */
#include "graph/graph.h"
#include "stream/stream.h"
#include "context/hooks.h"

/* Returns a reference to the graph's job, or NULL if that has to be rebuilt. */
static struct job *current_job(struct gmm_graph *graph)
{
	struct job *job;

	job = with_lock(&graph->gmm->observer_lock, graph->job ? job_get(graph->job) : NULL);

	/* gmm.ko cannot notify, so adoptions are polled: one load if nothing has changed. */
	if (!job || !job_verify(job))
		return job;
	job_put(job);
	return NULL;
}

/* Observers are not notified of writes, so the sources of cached casts are polled. */
static int check_cached_casts(struct gmm_graph *graph)
{
	const struct binding *binding;

	list_for_each_entry(binding, &graph->results, link)
		if (graph_binding_is_outdated(binding))
			return graph_report_stale(graph, NULL, NULL);
	return 0;
}

/* Returns a reference to a job that may be launched. Caller holds graph_lock(). */
static int ready_job(struct gmm_graph *graph, struct job **out)
{
	int ret;

	*out = current_job(graph);
	ret = *out ? 0 : graph_rebuild(graph, out);
	if (ret)
		return ret;
	ret = check_cached_casts(graph) ?: job_check_reads(*out);
	if (ret)
		job_put(*out);
	return ret;
}

int gmm_graph_check(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg)
{
	int ret = graph_check(graph);
	struct job *job;

	if (ret)
		return ret;
	graph_lock(graph);
	ret = graph_report_stale(graph, fn, arg);
	if (!ret && graph->in_arena) {
		ret = ready_job(graph, &job);
		if (!ret)
			job_put(job);
	}
	graph_unlock(graph);
	return ret;
}

static int submit(struct gmm_graph *graph, struct job *job, struct gmm_stream *stream)
{
	struct fence *last = graph->order ? &graph->order->last_launch : &graph->last_launch;
	int ret = stream_order_after_fence(stream, *last);
	uint64_t ticket = 0;

	if (!ret)
		ret = stream_replay(stream, job, &ticket);
	if (ticket)
		*last = (struct fence){ &stream->heap, ticket };
	if (ret)
		return ret;

	call_trace_hook(graph_launched, graph);
	graph->launches++;
	for (size_t i = 0; i < graph->written.count; i++) {
		graph->written.at[i]->launched = true;
		graph->written.at[i]->version = storage_version(job->written.at[i].storage);
	}
	return 0;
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

	graph_lock(graph);
	ret = ready_job(graph, &job);
	if (!ret) {
		ret = submit(graph, job, stream);
		job_put(job);
	}
	graph_unlock(graph);
	if (!ret || ret == -ESTALE || ret == -ENXIO || ret == -ENODATA)
		counter_add(graph->gmm->counters, ret ? GMM_COUNTER_REFUSALS : GMM_COUNTER_LAUNCHES,
			    1);
	return ret ? fail_in(ret, "cannot launch the graph") : 0;
}
