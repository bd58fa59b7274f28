// SPDX-License-Identifier: MIT
/*
 * The process's one trace recorder. It keeps its own table of the storages that it has recorded. So
 * however calls race with each other and with the start of the recording, the trace has one alloc
 * or adopt node for a storage, then its uses, then one free node.
 *
 * In the lock order, the recorder's lock comes just before storage.lock.
 */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "graph/graph.h"
#include "storage/id.h"
#include "context/hooks.h"
#include "trace/record/file.h"
#include "trace/record/node.h"
#include "trace/trace.h"

/* The storage that the trace has in one slot of the id table. */
struct recorded_storage {
	gmm_id id; /* 0 if there is none */
	gmm_id storage; /* its own id, or its parent's: an adoption of owned storage is a view */
	const struct gmm *gmm;
	char *addr;
	uint64_t size;
	char device[sizeof(((struct device *)0)->name)];
};

struct trace_recorder {
	struct record_file file;
	int err; /* the errno that truncated the trace */
	bool from_env; /* $GMM_TRACE started it, so no caller will see an error */
	uint64_t nodes, threads;
	struct json_writer text;
	VEC(struct recorded_storage) storages;
	VEC(struct recorded_operand) operands;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards these */
static struct trace_recorder *recorder;
static uint64_t recordings; /* started by this process or its ancestors by fork() */
static pid_t env_pid; /* the last of those processes that acted on $GMM_TRACE */

static void fail_recording(struct trace_recorder *r, int err)
{
	char path[sizeof(r->file.path)];

	if (r->err)
		return;
	r->err = err;
	context_trace_hooks = NULL;
	if (!r->from_env)
		return;
	gmm_escape(path, sizeof(path), r->file.path);
	errno = err;
	dprintf(STDERR_FILENO, "libgmm: GMM_TRACE: %s is cut off: %m\n", path);
}

static void flush(struct trace_recorder *r)
{
	int err = r->err ?: r->text.failed ? ENOMEM : 0;

	if (!err)
		err = record_file_append(&r->file, r->text.text, r->text.length);
	if (err)
		fail_recording(r, err);
	r->text.length = 0;
}

static void add_call(struct trace_recorder *r, const struct recorded_call *call)
{
	static __thread struct recorded_thread thread;
	static __thread uint64_t recording;

	if (recording != recordings) {
		recording = recordings;
		thread = (struct recorded_thread){ ++r->nodes, ++r->threads };
		record_format_thread(&r->text, thread);
	}
	record_format_call(&r->text, ++r->nodes, thread, call);
}

static struct recorded_storage *find_storage(struct trace_recorder *r, gmm_id id)
{
	size_t slot = id % ID_GENERATION;

	return id && slot < r->storages.capacity && r->storages.at[slot].id == id ?
		       &r->storages.at[slot] :
		       NULL;
}

/* A tensor that another thread has freed meanwhile is recorded as undefined. */
static struct recorded_operand tensor_operand(struct trace_recorder *r,
					      const struct gmm_tensor *tensor, uint64_t extent,
					      bool written)
{
	const struct recorded_storage *entry = find_storage(r, tensor->id);
	const struct recorded_storage *owner = entry ? find_storage(r, entry->storage) : NULL;
	struct recorded_operand m = { *tensor, extent, .input = true, .output = written };

	if (owner) {
		m.tensor.offset += entry->addr - owner->addr;
		m.storage = owner->id;
		m.device = owner->device;
	}
	return m;
}

static struct recorded_operand whole_operand(struct trace_recorder *r,
					     const struct recorded_storage *t, bool written)
{
	return tensor_operand(r, &(struct gmm_tensor){ t->id, 0, GMM_U8, 1, { t->size }, { 1 } },
			      t->size, written);
}

static void record_free(struct trace_recorder *r, struct recorded_storage *entry)
{
	if (entry->id && entry->id == entry->storage) {
		struct recorded_operand whole = whole_operand(r, entry, false);

		add_call(r, &(struct recorded_call){ "free", .operands = &whole, .count = 1 });
	}
	entry->id = 0;
}

/* Caller holds @s->lock. */
static void record_new_storage(struct trace_recorder *r, struct recorded_storage *entry,
			       const struct storage *s)
{
	const struct gmm *gmm = load_relaxed(&s->gmm);
	bool on_gpu = s->place == GMM_DEVICE && gmm->device->is_gpu;
	struct recorded_operand whole;

	/* The free of the slot's previous storage may not have been reported yet. */
	record_free(r, entry);
	*entry = (struct recorded_storage){ s->id,   s->parent ? s->parent_id : s->id,
					    gmm,     s->addr,
					    s->size, "cpu" };
	if (on_gpu)
		memcpy(entry->device, gmm->device->name, sizeof(entry->device));

	whole = whole_operand(r, entry, true);
	whole.input = s->parent;
	add_call(r, &(struct recorded_call){ s->backing->owned ? "alloc" : "adopt", NULL,
					     s->labels.label, &whole, 1 });
}

/* Records the slot's storage if it is live and new. Returns false if the slot was never used. */
static bool record_slot(struct trace_recorder *r, size_t slot, bool views)
{
	struct storage *s = id_slot(slot);
	bool used;

	if (vec_reserve(&r->storages, slot + 1)) {
		fail_recording(r, ENOMEM);
		return false;
	}
	spin_lock(&s->lock);
	used = s->id;
	if (s->holds && !(s->state & STORAGE_FREED) && (views || !s->parent) &&
	    !find_storage(r, s->id))
		record_new_storage(r, &r->storages.at[slot], s);
	spin_unlock(&s->lock);
	flush(r);
	return used;
}

/* Slots are allocated in order, but a forked child lacks its parent's chunks. */
static void record_all_slots(struct trace_recorder *r, bool views)
{
	for (size_t first = 0; first < ID_GENERATION; first += ID_CHUNK_SLOTS) {
		size_t slot = first ?: 1;

		while (slot < first + ID_CHUNK_SLOTS && id_slot(slot) &&
		       record_slot(r, slot, views))
			slot++;
	}
}

/* Returns the recorder with the lock held, or NULL without it if nothing is being recorded. */
static struct trace_recorder *lock_recorder(void)
{
	pthread_mutex_lock(&lock);
	if (recorder && !recorder->err)
		return recorder;
	pthread_mutex_unlock(&lock);
	return NULL;
}

static void flush_and_unlock(struct trace_recorder *r)
{
	flush(r);
	pthread_mutex_unlock(&lock);
}

static void storage_created(gmm_id id)
{
	struct trace_recorder *r = lock_recorder();

	if (!r)
		return;
	record_slot(r, id % ID_GENERATION, true);
	flush_and_unlock(r);
}

static void storage_freed(gmm_id id)
{
	struct trace_recorder *r = lock_recorder();
	struct recorded_storage *entry;

	if (!r)
		return;
	entry = find_storage(r, id);
	if (entry)
		record_free(r, entry);
	flush_and_unlock(r);
}

static void context_closed(const struct gmm *gmm)
{
	struct trace_recorder *r = lock_recorder();

	if (!r)
		return;
	for (size_t slot = 0; slot < r->storages.capacity; slot++) {
		if (r->storages.at[slot].gmm == gmm)
			record_free(r, &r->storages.at[slot]);
		flush(r);
	}
	flush_and_unlock(r);
}

/* Like lock_recorder(), but also reserves room for @count operands. */
static struct trace_recorder *lock_and_reserve(size_t count)
{
	struct trace_recorder *r = lock_recorder();

	if (!r || !vec_reserve(&r->operands, count))
		return r;
	fail_recording(r, ENOMEM);
	flush_and_unlock(r);
	return NULL;
}

static void op_queued(const struct op *op)
{
	struct trace_recorder *r = lock_and_reserve(op->nr_operands);

	if (!r)
		return;
	for (size_t i = 0; i < op->nr_operands; i++)
		r->operands.at[i] = tensor_operand(r, &op->operands[i].tensor,
						   op->operands[i].extent, op->operands[i].write);
	add_call(r,
		 &(struct recorded_call){ op_name(op->kind), op->kernel ? op->kernel->name : NULL,
					  NULL, r->operands.at, op->nr_operands });
	flush_and_unlock(r);
}

static void graph_launched(const struct gmm_graph *graph)
{
	struct trace_recorder *r = lock_and_reserve(graph->count);
	size_t count = 0;

	if (!r)
		return;
	for (size_t i = 0; i < graph->count; i++) {
		const struct binding *binding = &graph->bindings[i];

		if (!binding->dormant)
			r->operands.at[count++] = tensor_operand(r, &graph->tensors[i],
								 binding->extent, binding->written);
	}
	add_call(r, &(struct recorded_call){ "graph_launch", .operands = r->operands.at,
					     .count = count });
	flush_and_unlock(r);
}

static const struct trace_hooks hooks = {
	.storage_created = storage_created,
	.storage_freed = storage_freed,
	.op_queued = op_queued,
	.graph_launched = graph_launched,
	.context_closed = context_closed,
};

/* Caller holds the lock, and has closed the file. */
static void free_recorder(void)
{
	context_trace_hooks = NULL;
	free(recorder->text.text);
	free(recorder->storages.at);
	free(recorder->operands.at);
	free(recorder);
	recorder = NULL;
}

/* Caller holds the lock. */
static int stop_recording(void)
{
	struct trace_recorder *r = recorder;
	int err, ret = 0;

	record_format_tail(&r->text);
	flush(r);
	err = record_file_close(&r->file);
	if (err)
		fail_recording(r, err);
	if (r->err) {
		errno = r->err;
		ret = fail_errno("write it");
		error_prefix("%s is cut off", r->file.path);
	}
	free_recorder();
	return ret;
}

/* Caller holds the lock. */
static int start_recording(const char *path, bool from_env)
{
	struct trace_recorder *r;
	int ret;

	if (recorder)
		return fail(-EEXIST, "this process is recording to %s already",
			    recorder->file.path);
	r = calloc(1, sizeof(*r));
	if (!r)
		return no_memory();
	ret = from_env ? record_file_open_shared(&r->file, path, env_pid) :
			 record_file_open(&r->file, path);
	if (ret) {
		free(r);
		return ret;
	}
	recorder = r;
	recordings++;
	r->nodes = PROCESS_NODE;
	record_format_head(&r->text);
	flush(r);

	/* Each slot's lock ensures that its storage is found here or sees that tracing is on. */
	context_trace_hooks = r->err ? NULL : &hooks;
	record_all_slots(r, false);
	record_all_slots(r, true);
	if (r->err)
		return stop_recording();
	r->from_env = from_env;
	return 0;
}

int gmm_trace_start(const char *path)
{
	if (!path)
		return fail_null();
	return with_lock(&lock, start_recording(path, false));
}

int gmm_trace_stop(void)
{
	return with_lock(&lock, recorder ? stop_recording() :
					   fail(-EINVAL, "this process is not recording a trace"));
}

int trace_record_from_env(void)
{
	const char *name = secure_getenv("GMM_TRACE");
	int ret = 0;

	if (!name || !*name)
		return 0;
	pthread_mutex_lock(&lock);
	if (env_pid != getpid() && !recorder)
		ret = start_recording(name, true);
	if (!ret)
		env_pid = getpid();
	pthread_mutex_unlock(&lock);
	return ret ? fail_in(ret, "GMM_TRACE") : 0;
}

DEFINE_FORK_LOCK(lock)

static void in_child(void)
{
	if (recorder) {
		close(recorder->file.fd);
		free_recorder();
	}
	pthread_mutex_unlock(&lock);
}

static void __attribute__((constructor)) watch_forks(void)
{
	pthread_atfork(fork_prepare, fork_parent, in_child);
}

static void __attribute__((destructor)) finish_at_exit(void)
{
	if (!lock_at_exit(&lock))
		return;
	if (recorder)
		stop_recording();
	pthread_mutex_unlock(&lock);
}
