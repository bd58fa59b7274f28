// SPDX-License-Identifier: MIT
/* A source that reads through the caller's callbacks. */
#include <string.h>

#include "core/error.h"
#include "core/thread.h"
#include "io/path.h"
#include "io/read_window.h"
#include "io/url.h"

#define REQUEST_SIZE (8 * MIB)
#define MAX_ERRNO 4095

struct store_source {
	struct source base;
	struct gmm_store store;
	void *file;
	char *path;
	char name[];
};

struct store_call {
	struct store_source *s;
	int (*fn)(struct store_call *call);
	void *buf;
	size_t size;
	uint64_t offset;
	struct saved_error error;
};

static struct store_source *as_store(struct source *s)
{
	return container_of(s, struct store_source, base);
}

static void *run_call(void *arg)
{
	struct store_call *call = arg;
	const struct gmm_store *store = &call->s->store;
	int ret = call->fn(call);
	const char *text = ret && store->describe ? store->describe(store->arg) : NULL;

	if (ret > 0 || ret < -MAX_ERRNO)
		ret = fail(-EIO, "the store's callback returned %d, not 0 or a negative errno",
			   ret);
	else if (ret)
		error_set("the store failed: %s", text ?: strerror(-ret));
	error_save(&call->error, ret);
	return call;
}

static int make_call(struct store_call *call)
{
	const struct gmm_store *store = &call->s->store;
	void *returned = NULL;
	pthread_t thread;
	int ret;

	if (store->stop && __atomic_load_n(store->stop, __ATOMIC_ACQUIRE))
		return fail(-ECANCELED, "the store has been stopped");
	if (store->flags & GMM_STORE_OWN_THREAD) {
		ret = thread_start(&thread, "gmm-store", run_call, call);
		if (ret)
			return ret;
		pthread_join(thread, &returned);
		if (returned != call)
			return fail(-ECANCELED, "the store's callback ended its thread");
	} else {
		run_call(call);
	}
	return error_restore(&call->error);
}

static int call_open(struct store_call *call)
{
	struct store_source *s = call->s;

	return s->store.open(s->store.arg, s->path, &s->file, &s->base.size);
}

static int call_read(struct store_call *call)
{
	const struct store_source *s = call->s;

	return s->store.read(s->store.arg, s->file, call->buf, call->size, call->offset);
}

static int call_close(struct store_call *call)
{
	call->s->store.close(call->s->store.arg, call->s->file);
	return 0;
}

/* One call and a copy cost less than a call for each segment. */
static int store_fetch(struct source *s, struct read_cursor *c)
{
	const size_t size = c->end - c->offset;
	char *spare = c->count > 1 ? malloc(size) : NULL;
	struct store_call call = { as_store(s), call_read, spare ?: c->iov->iov_base, size,
				   c->offset };
	int ret = c->count > 1 && !spare ? no_memory() : make_call(&call);

	if (!ret && spare)
		read_window_copy(c, spare, c->offset, size);
	free(spare);
	return ret;
}

static int store_readv(struct source *s, struct iovec *iov, int count, uint64_t offset)
{
	struct read_cursor cursor = read_window_cursor(iov, count, offset);

	return read_window_read(s, store_fetch, &cursor);
}

/* The store's reads report a change. */
static int store_check_unchanged(struct source *s)
{
	return 0;
}

static uint64_t store_version(struct source *s)
{
	return source_unknown_version();
}

static int store_open_sibling(struct source *s, const char *name, struct source **out)
{
	char *path = path_beside(as_store(s)->path, name);
	int ret = path ? source_store_open(&as_store(s)->store, path, out) : no_memory();

	free(path);
	return ret;
}

static void store_close(struct source *source)
{
	struct store_source *s = as_store(source);

	read_window_forget(source);
	if (s->store.close)
		make_call(&(struct store_call){ s, call_close });
	free(s);
}

static const struct source_ops store_ops = {
	.readv = store_readv,
	.check_unchanged = store_check_unchanged,
	.open_sibling = store_open_sibling,
	.close = store_close,
	.probe = source_remote_probe,
	.get_direct = source_remote_get_direct,
	.version = store_version,
};

int source_store_open(const struct gmm_store *store, const char *path, struct source **out)
{
	const size_t size = strlen(path) + 1;
	struct store_source *s = malloc(sizeof(*s) + 2 * size);
	int ret;

	if (!s)
		return no_memory();
	*s = (struct store_source){ { &store_ops, s->name, 0, REQUEST_SIZE, store->depth ?: 1 },
				    *store };
	gmm_redact(path, s->name, size);
	s->path = memcpy(s->name + size, path, size);
	ret = make_call(&(struct store_call){ s, call_open });
	if (ret)
		free(s);
	else
		*out = &s->base;
	return ret;
}
