// SPDX-License-Identifier: MIT
#include "pool/pool.h"
#include "stream/stream.h"

void submission_retire(struct gmm_stream *stream, struct submission *submission)
{
	int ret = submission->job ? job_verify(submission->job) : 0;

	if (ret < 0)
		error_save(&stream->error, fail_in(ret, "memory changed under a queued operation"));
	job_put(submission->job);
	if (submission->held)
		storage_put(submission->held);
	free(submission);
}

void stream_retire_through(struct gmm_stream *stream, uint64_t ticket)
{
	if (ticket > load_relaxed(&stream->heap.passed))
		store_release(&stream->heap.passed, ticket);
	while (!list_empty(&stream->submissions) &&
	       list_first(&stream->submissions, struct submission, link)->ticket <= ticket)
		submission_retire(stream, container_of(list_shift(&stream->submissions),
						       struct submission, link));
	pool_collect(stream->gmm->pools[GMM_DEVICE], &stream->heap);
}

static bool has_finished(struct gmm_stream *stream, uint64_t ticket)
{
	int ret = stream_ops(stream)->poll(stream->queue, ticket);

	if (ret < 0)
		error_save(&stream->error, ret);
	return ret;
}

void stream_retire_finished(struct gmm_stream *stream)
{
	uint64_t through = 0;
	struct submission *submission;
	bool any = false;

	if (list_empty(&stream->submissions) && load_relaxed(&stream->heap.passed) == stream->last)
		return;
	list_for_each_entry(submission, &stream->submissions, link) {
		if (!has_finished(stream, submission->ticket))
			goto out;
		through = submission->ticket;
		any = true;
	}
	if (has_finished(stream, stream->last)) {
		through = stream->last;
		any = true;
	}
out:
	if (any)
		stream_retire_through(stream, through);
}

int stream_wait_through(struct gmm_stream *stream, uint64_t ticket)
{
	int ret;

	pthread_mutex_unlock(&stream->lock);
	ret = stream_ops(stream)->wait(stream->queue, ticket);
	pthread_mutex_lock(&stream->lock);
	if (ret == -EBUSY)
		return ret;
	error_save(&stream->error, ret);
	stream_retire_through(stream, ticket);
	return 0;
}

uint64_t stream_tail(struct gmm_stream *stream)
{
	if (stream->shared)
		stream->last = stream_ops(stream)->record(stream->queue);
	return stream->last;
}

int stream_submit_as(struct gmm_stream *stream, struct job *job, struct submission *submission)
{
	int ret;

	if (++stream->nr_submitted % POLL_EVERY == 0)
		stream_retire_finished(stream);

	for (size_t i = 0; i < job->written.count; i++)
		storage_written(job->written.at[i].storage);

	submission->job = job_get(job);
	ret = stream_ops(stream)->submit(stream->queue, &job->batch, &submission->ticket);
	stream->last = submission->ticket;
	list_add_tail(&submission->link, &stream->submissions);
	if (job->queue)
		job_set_fences(job, (struct fence){ &stream->heap, submission->ticket });
	return ret;
}

int stream_submit(struct gmm_stream *stream, struct job *job)
{
	struct submission *submission = calloc(1, sizeof(*submission));

	return submission ? stream_submit_as(stream, job, submission) : no_memory();
}
