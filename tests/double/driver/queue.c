// SPDX-License-Identifier: GPL-2.0
/*
 * Scheduling. Work runs only once it is due, and becomes due only when a client waits for it, polls
 * it often enough, or waits for work that is ordered after it. The thread that makes it due runs
 * it, except that host functions run on the callback thread.
 *
 * A client may also wait for a host function by its own means, which the double cannot see. So a
 * host function that has been queued for a whole tick becomes due by itself.
 *
 * A destroyed stream is freed once it is empty. Code that drops the lock must therefore hold a
 * point, never a stream.
 */
#include <stdlib.h>
#include <sys/param.h>
#include <time.h>

#include "work.h"

#define POLLS_REFUSED 3
#define TICK_SECONDS 1

struct stream *streams;

static uint64_t last_number;
static size_t host_functions;
static bool have_callback_thread;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

struct stream *queue_create(CUcontext context, uint64_t owner, bool blocking)
{
	struct stream *stream = xcalloc(sizeof(*stream));

	stream->number = ++last_number;
	stream->context = context;
	stream->owner = owner;
	stream->tail = &stream->head;
	stream->blocking = blocking;
	stream->next = streams;
	streams = stream;
	return stream;
}

static void reap(void)
{
	for (struct stream **link = &streams; *link;) {
		struct stream *stream = *link;

		if (stream->destroyed && !stream->head) {
			*link = stream->next;
			free(stream);
		} else {
			link = &stream->next;
		}
	}
}

void queue_destroy(struct stream *stream)
{
	stream->destroyed = true;
	reap();
}

struct point queue_end(const struct stream *stream)
{
	return (struct point){ stream->number, stream->last };
}

/* Returns the stream that has not reached @point yet, or NULL if @point is complete. */
static struct stream *pending_stream(struct point point)
{
	for_each_stream(stream) {
		if (stream->number == point.stream)
			return stream->head && stream->head->number <= point.op ? stream : NULL;
	}
	return NULL;
}

static struct op *due_op(const struct stream *stream)
{
	return stream->head && stream->head->number <= stream->due ? stream->head : NULL;
}

static void retire(struct stream *stream)
{
	struct op *op = stream->head;

	stream->head = op->next;
	if (!stream->head)
		stream->tail = &stream->head;
	stream->polls = 0;
	free(op);
}

/*
 * Advances @stream by one step, and returns whether it made progress. A fault drops all later work.
 */
static bool step(struct stream *stream)
{
	struct op *op = due_op(stream);
	struct stream *other;

	if (!op || op->kind == OP_HOST)
		return false;
	if (op->kind == OP_WAIT) {
		other = pending_stream(op->wait);
		if (other && other->due >= op->wait.op)
			return false;
		if (other) {
			other->due = op->wait.op;
			return true;
		}
	} else if (!sticky_error) {
		sticky_error = op->kind == OP_COPY ? copy_run(op) : launch_run(op);
	}
	retire(stream);
	return true;
}

static void run_due(void)
{
	bool changed;

	do {
		changed = false;
		for_each_stream(stream) {
			while (step(stream))
				changed = true;
		}
	} while (changed);
	reap();
	pthread_cond_broadcast(&progress);
}

/* The operation stays at its stream's head meanwhile, which keeps both alive. */
static bool run_host_function(void)
{
	for_each_stream(stream) {
		const struct op *op = due_op(stream);

		if (!op || op->kind != OP_HOST)
			continue;
		if (!sticky_error) {
			pthread_mutex_unlock(&driver_lock);
			op->host.fn(op->host.userData);
			pthread_mutex_lock(&driver_lock);
		}
		retire(stream);
		host_functions--;
		run_due();
		return true;
	}
	return false;
}

static void make_host_functions_due(uint64_t up_to)
{
	for_each_stream(stream) {
		for_each_op(op, stream) {
			if (op->kind == OP_HOST && op->number <= up_to)
				stream->due = MAX(stream->due, op->number);
		}
	}
	run_due();
}

/* The thread exits when no host function is queued, so an idle client has no extra thread. */
static void *callback_thread(void *unused)
{
	on_callback_thread = true;
	pthread_mutex_lock(&driver_lock);
	while (host_functions) {
		uint64_t queued_before_tick = last_number;
		struct timespec tick;
		int err = 0;

		clock_gettime(CLOCK_MONOTONIC, &tick);
		tick.tv_sec += TICK_SECONDS;
		while (host_functions && !err)
			if (!run_host_function())
				err = pthread_cond_clockwait(&progress, &driver_lock,
							     CLOCK_MONOTONIC, &tick);
		make_host_functions_due(queued_before_tick);
	}
	have_callback_thread = false;
	pthread_mutex_unlock(&driver_lock);
	return NULL;
}

static void need_callback_thread(void)
{
	pthread_t thread;

	host_functions++;
	if (have_callback_thread)
		return;
	if (pthread_create(&thread, NULL, callback_thread, NULL))
		die("cannot start the callback thread");
	pthread_detach(thread);
	have_callback_thread = true;
}

static void append(struct stream *stream, struct op *op)
{
	op->number = ++last_number;
	stream->last = op->number;
	*stream->tail = op;
	stream->tail = &op->next;
}

static struct op *wait_new(struct point point)
{
	return op_new(&(struct op){ .kind = OP_WAIT, .wait = point }, 0);
}

static void count_copy(const struct copy *copy)
{
	if (copy->to.place == PLACE_PAGEABLE || copy->from.place == PLACE_PAGEABLE ||
	    copy->from.place == PLACE_STAGED)
		counters.pageable_copies++;
	else if (copy->to.place == PLACE_PINNED || copy->from.place == PLACE_PINNED)
		counters.pinned_copies++;
}

/* Takes ownership of @op. Returns the point just after it. */
struct point queue_push(struct stream *stream, struct op *op)
{
	for_each_stream(other) {
		if (other->head && other->context == stream->context &&
		    ((stream->owner == OWNER_LEGACY && other->blocking) ||
		     (other->owner == OWNER_LEGACY && stream->blocking)))
			append(stream, wait_new(queue_end(other)));
	}
	if (op->kind == OP_HOST)
		need_callback_thread();
	else if (op->kind == OP_COPY)
		count_copy(&op->copy);
	append(stream, op);
	return queue_end(stream);
}

struct point queue_push_wait(struct stream *stream, struct point point)
{
	return queue_push(stream, wait_new(point));
}

static void make_due(struct stream *stream, struct point point)
{
	stream->due = MAX(stream->due, point.op);
	run_due();
}

CUresult queue_poll(struct point point)
{
	struct stream *stream = pending_stream(point);

	if (stream && ++stream->polls > POLLS_REFUSED)
		make_due(stream, point);
	return sticky_error ?: pending_stream(point) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult queue_wait(struct point point)
{
	struct stream *stream = pending_stream(point);

	if (stream)
		make_due(stream, point);
	while (pending_stream(point))
		pthread_cond_wait(&progress, &driver_lock);
	return sticky_error;
}

/* Returns once @context, or every context if that is NULL, has nothing queued. */
CUresult queue_drain(CUcontext context)
{
	for (struct stream *stream = streams; stream;) {
		if (stream->head && (!context || stream->context == context)) {
			queue_wait(queue_end(stream));
			stream = streams;
		} else {
			stream = stream->next;
		}
	}
	return sticky_error;
}

bool queue_uses_range(const struct range *range, enum place place)
{
	for_each_stream(stream) {
		for_each_op(op, stream) {
			if (op_uses(op, range, place))
				return true;
		}
	}
	return false;
}

bool queue_uses_module(uint64_t module)
{
	for_each_stream(stream) {
		for_each_op(op, stream) {
			if (op->kind == OP_LAUNCH && op->launch.module == module)
				return true;
		}
	}
	return false;
}
