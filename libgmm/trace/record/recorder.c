// SPDX-License-Identifier: MIT
/*
 * The process's one recorder. It keeps its own account of the storages that it has
 * announced, so however calls race with each other and with the start, a storage is
 * announced once, then mentioned, then freed once.
 *
 * Its lock comes just before storage.lock.
 */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "graph/graph.h"
#include "storage/id.h"
#include "context/hooks.h"
#include "trace/record/file.h"
#include "trace/record/node.h"

/* Whoever the trace has in one slot of the id table. */
struct tenant {
	gmm_id id; /* 0 if nobody */
	gmm_id storage; /* its own id, or its parent's: an adoption inside owned storage is a view */
	const struct gmm *gmm;
	char *addr;
	uint64_t size;
	char device[sizeof(((struct device *)0)->name)];
};

struct recorder {
	struct record_file file;
	int err; /* the errno that cut the trace off */
	bool unattended; /* $GMM_TRACE started it, so no caller will ask how it went */
	uint64_t nodes, threads;
	struct json_writer text;
	VEC(struct tenant) tenants;
	VEC(struct recorded_operand) mentions;
};

atomic_bool tracer_on;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards these */
static struct recorder *recorder;
static uint64_t recordings; /* begun here, or in a process that forked this one */
static pid_t obeyed; /* the last of those processes to act on $GMM_TRACE */

static void cut_off(struct recorder *r, int err)
{
	char path[sizeof(r->file.path)];

	if (r->err)
		return;
	r->err = err;
	tracer_on = false;
	if (!r->unattended)
		return;
	gmm_escape(path, sizeof(path), r->file.path);
	errno = err;
	dprintf(STDERR_FILENO, "libgmm: GMM_TRACE: %s is cut off: %m\n", path);
}

static void flush(struct recorder *r)
{
	int err = r->err ?: r->text.failed ? ENOMEM : 0;

	if (!err)
		err = record_file_append(&r->file, r->text.text, r->text.length);
	if (err)
		cut_off(r, err);
	r->text.length = 0;
}

static void add_call(struct recorder *r, const struct recorded_call *call)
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

static struct tenant *find_tenant(struct recorder *r, gmm_id id)
{
	size_t slot = id % ID_GENERATION;

	return id && slot < r->tenants.room && r->tenants.at[slot].id == id ? &r->tenants.at[slot] :
									      NULL;
}

/* A tensor that another thread has freed meanwhile is undefined. */
static struct recorded_operand mention(struct recorder *r, const struct gmm_tensor *tensor,
				       uint64_t extent, bool written)
{
	const struct tenant *tenant = find_tenant(r, tensor->id);
	const struct tenant *owner = tenant ? find_tenant(r, tenant->storage) : NULL;
	struct recorded_operand m = { *tensor, extent, .input = true, .output = written };

	if (owner) {
		m.tensor.offset += tenant->addr - owner->addr;
		m.storage = owner->id;
		m.device = owner->device;
	}
	return m;
}

static struct recorded_operand mention_whole(struct recorder *r, const struct tenant *t,
					     bool written)
{
	return mention(r, &(struct gmm_tensor){ t->id, 0, GMM_U8, 1, { t->size }, { 1 } }, t->size,
		       written);
}

static void see_off(struct recorder *r, struct tenant *tenant)
{
	if (tenant->id && tenant->id == tenant->storage) {
		struct recorded_operand whole = mention_whole(r, tenant, false);

		add_call(r, &(struct recorded_call){ "free", .operands = &whole, .count = 1 });
	}
	tenant->id = 0;
}

/* Under the storage's lock. */
static void take_in(struct recorder *r, struct tenant *tenant, const struct storage *s)
{
	const struct gmm *gmm = load_relaxed(&s->gmm);
	bool on_gpu = s->place == GMM_DEVICE && gmm->device->is_gpu;
	struct recorded_operand whole;

	/* The free of the slot's last tenant may still be on its way here. */
	see_off(r, tenant);
	*tenant = (struct tenant){ s->id, s->parent ? s->parent_id : s->id, gmm, s->addr, s->size,
				   "cpu" };
	if (on_gpu)
		memcpy(tenant->device, gmm->device->name, sizeof(tenant->device));

	whole = mention_whole(r, tenant, true);
	whole.input = s->parent;
	add_call(r, &(struct recorded_call){ s->block ? "alloc" : "adopt", NULL, s->notes.label,
					     &whole, 1 });
}

/* Announces the slot's tenant if that is due. Returns false if it has never had one. */
static bool announce(struct recorder *r, size_t slot, bool views)
{
	struct storage *s = id_slot(slot);
	bool used;

	if (vec_reserve(&r->tenants, slot + 1)) {
		cut_off(r, ENOMEM);
		return false;
	}
	spin_lock(&s->lock);
	used = s->id;
	if (s->holds && !(s->state & STORAGE_FREED) && (views || !s->parent) &&
	    !find_tenant(r, s->id))
		take_in(r, &r->tenants.at[slot], s);
	spin_unlock(&s->lock);
	flush(r);
	return used;
}

/* Slots are taken in order, but a forked child lacks its parent's chunks. */
static void announce_all(struct recorder *r, bool views)
{
	for (size_t first = 0; first < ID_GENERATION; first += ID_CHUNK_SLOTS) {
		size_t slot = first ?: 1;

		while (slot < first + ID_CHUNK_SLOTS && id_slot(slot) && announce(r, slot, views))
			slot++;
	}
}

/* Locks the recorder, unless there is nothing to record to. */
static struct recorder *enter(void)
{
	pthread_mutex_lock(&lock);
	if (recorder && !recorder->err)
		return recorder;
	pthread_mutex_unlock(&lock);
	return NULL;
}

static void leave(struct recorder *r)
{
	flush(r);
	pthread_mutex_unlock(&lock);
}

void tracer_born(gmm_id id)
{
	struct recorder *r = enter();

	if (!r)
		return;
	announce(r, id % ID_GENERATION, true);
	leave(r);
}

void tracer_freed(gmm_id id)
{
	struct recorder *r = enter();
	struct tenant *tenant;

	if (!r)
		return;
	tenant = find_tenant(r, id);
	if (tenant)
		see_off(r, tenant);
	leave(r);
}

void tracer_closed(const struct gmm *gmm)
{
	struct recorder *r = enter();

	if (!r)
		return;
	for (size_t slot = 0; slot < r->tenants.room; slot++) {
		if (r->tenants.at[slot].gmm == gmm)
			see_off(r, &r->tenants.at[slot]);
		flush(r);
	}
	leave(r);
}

/* As enter(), with room for @count mentions. */
static struct recorder *enter_with(size_t count)
{
	struct recorder *r = enter();

	if (!r || !vec_reserve(&r->mentions, count))
		return r;
	cut_off(r, ENOMEM);
	leave(r);
	return NULL;
}

void tracer_queued(const struct op *op)
{
	struct recorder *r = enter_with(op->nr_operands);

	if (!r)
		return;
	for (size_t i = 0; i < op->nr_operands; i++)
		r->mentions.at[i] = mention(r, &op->operands[i].tensor, op->operands[i].extent,
					    op->operands[i].write);
	add_call(r,
		 &(struct recorded_call){ op_name(op->kind), op->kernel ? op->kernel->name : NULL,
					  NULL, r->mentions.at, op->nr_operands });
	leave(r);
}

void tracer_launched(const struct gmm_graph *graph)
{
	struct recorder *r = enter_with(graph->count);
	size_t count = 0;

	if (!r)
		return;
	for (size_t i = 0; i < graph->count; i++) {
		const struct binding *binding = &graph->bindings[i];

		if (!binding->dormant)
			r->mentions.at[count++] =
				mention(r, &graph->tensors[i], binding->extent, binding->written);
	}
	add_call(r, &(struct recorded_call){ "graph_launch", .operands = r->mentions.at,
					     .count = count });
	leave(r);
}

/* Under the lock. The file is closed. */
static void discard(void)
{
	tracer_on = false;
	free(recorder->text.text);
	free(recorder->tenants.at);
	free(recorder->mentions.at);
	free(recorder);
	recorder = NULL;
}

/* Under the lock. */
static int finish(void)
{
	struct recorder *r = recorder;
	int err, ret = 0;

	record_format_tail(&r->text);
	flush(r);
	err = record_file_close(&r->file);
	if (err)
		cut_off(r, err);
	if (r->err) {
		errno = r->err;
		ret = fail_errno("write it");
		error_prefix("%s is cut off", r->file.path);
	}
	discard();
	return ret;
}

/* Under the lock. */
static int begin(const char *path, bool unattended)
{
	struct recorder *r;
	int ret;

	if (recorder)
		return fail(-EEXIST, "this process is recording to %s already",
			    recorder->file.path);
	r = calloc(1, sizeof(*r));
	if (!r)
		return no_memory();
	ret = unattended ? record_file_open_shared(&r->file, path, obeyed) :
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

	/* A slot's lock orders the two: its tenant is found here, or sees that tracing is on. */
	tracer_on = !r->err;
	announce_all(r, false);
	announce_all(r, true);
	if (r->err)
		return finish();
	r->unattended = unattended;
	return 0;
}

int gmm_trace_start(const char *path)
{
	int ret;

	if (!path)
		return fail_null();
	pthread_mutex_lock(&lock);
	ret = begin(path, false);
	pthread_mutex_unlock(&lock);
	return ret;
}

int gmm_trace_stop(void)
{
	int ret;

	pthread_mutex_lock(&lock);
	ret = recorder ? finish() : fail(-EINVAL, "this process is not recording a trace");
	pthread_mutex_unlock(&lock);
	return ret;
}

int tracer_opened(void)
{
	const char *name = secure_getenv("GMM_TRACE");
	int ret = 0;

	if (!name || !*name)
		return 0;
	pthread_mutex_lock(&lock);
	if (obeyed != getpid() && !recorder)
		ret = begin(name, true);
	if (!ret)
		obeyed = getpid();
	pthread_mutex_unlock(&lock);
	return ret ? fail_in(ret, "GMM_TRACE") : 0;
}

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
	if (recorder) {
		close(recorder->file.fd);
		discard();
	}
	pthread_mutex_unlock(&lock);
}

static void __attribute__((constructor)) watch_forks(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
}

/* A signal handler may call exit() while its thread has the lock, so this does not wait for ever. */
static void __attribute__((destructor)) finish_at_exit(void)
{
	struct timespec deadline;

	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec++;
	if (pthread_mutex_timedlock(&lock, &deadline))
		return;
	if (recorder)
		finish();
	pthread_mutex_unlock(&lock);
}
