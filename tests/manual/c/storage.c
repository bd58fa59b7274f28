// SPDX-License-Identifier: GPL-2.0
/* The examples of kernels, adoption, pools, casts and traces. */
#include <sys/mman.h>

#include "harness.h"

#include "kernel.inc"

EXAMPLE(kernel)
{
	float values[] = { 1, 2 };

	scale(&(struct scale_args){ values, 3 }, 1, 2);
	assert(values[0] == 1 && values[1] == 6);
}

EXAMPLE(launch)
{
	if (strcmp(context_info().device, "host"))
		skip("the double runs only the kernels that it was built with");
#include "launch.inc"
	assert(element(&x, X_COUNT - 1) == 2);
}

EXAMPLE(adopt)
{
#include "adopt.inc"
	assert(element(&x, 0) == 42 && element(&x, 1) == 0);
}

EXAMPLE(unmap)
{
	size_t size = 1 << 20;
	void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	gmm_id id;

	if (!context_info().module_abi)
		skip("it needs gmm.ko");
#include "unmap.inc"
	assert(strstr(gmm_last_error(), "unmapped"));
}

static int registered, sent;

static int register_range(void *arg, struct gmm_registration *registration)
{
	registration->cookie = &sent;
	registered++;
	return 0;
}

static void deregister_range(void *arg, const struct gmm_registration *registration)
{
	registered--;
}

static void send_and_wait(void *cookie, void *buffer, size_t size)
{
	*(int *)cookie = registered;
}

EXAMPLE(rcache)
{
	static char buffer[1 << 16];
	size_t size = sizeof(buffer);

#include "rcache.inc"
	assert(sent == 1 && registered == 0);
}

EXAMPLE(peer)
{
	struct gmm_tensor there;
	struct gmm *other;

	check(gmm_open(NULL, &other));
	check(gmm_tensor_alloc(other, GMM_F32, 1, (int64_t[]){ X_COUNT },
			       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &there));
#include "peer.inc"
	check(gmm_copy_peer(stream, &y, &there));
	assert(element(&y, 1) == 1);
}

EXAMPLE(cache)
{
	gmm_close(gmm);
#include "cache.inc"
	check(gmm_stream_create(gmm, NULL, &stream));
}

EXAMPLE(reuse)
{
	void *before, *after;
	gmm_id first, second;
	int64_t size = 1 << 20;

#define queue_work(id)                                                                            \
	check(gmm_address(gmm, id, &before) ?:                                                    \
		      gmm_fill(stream, &(struct gmm_tensor){ id, 0, GMM_U8, 1, { size }, { 1 } }, \
			       ""))
#include "reuse.inc"
#undef queue_work
	check(gmm_address(gmm, second, &after));
	assert(first != second && before == after);
}

EXAMPLE(autocast)
{
	struct gmm_tensor half, tensors[2];
	struct gmm_list *inputs = &(struct gmm_list){ 2, tensors };

	check(gmm_tensor_alloc(gmm, GMM_BF16, 1, x.shape,
			       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &half));
	check(gmm_cast(stream, &half, &x, NULL));
	tensors[0] = x;
	tensors[1] = half;
#define queue_work(list) check(gmm_copy(stream, &y, &(list)->tensors[1]))
#include "autocast.inc"
	assert(dtype == GMM_F32 && element(&y, 0) == 1);
}

static void step(void)
{
	check(gmm_copy(stream, &y, &x));
}

EXAMPLE(record)
{
	struct gmm_trace_info info = { .size = sizeof(info) };
	struct gmm_trace *trace;

#include "record.inc"
	check(gmm_trace_open("step.json", NULL, &trace));
	check(gmm_trace_query(trace, &info));
	assert(info.recorded && info.nodes >= 3 && !gmm_trace_warning(trace, 0));
}

EXAMPLE(sleep)
{
	struct gmm_alloc_opts opts = { .size = sizeof(opts), .place = GMM_DEVICE };
	struct gmm_tensor weight, kv;
	const struct gmm_list *kv_cache = &(struct gmm_list){ 1, &kv };
	struct gmm_arena *arena;

	check(gmm_arena_create(gmm, NULL, &arena));
	opts.arena = arena;
	check(gmm_tensor_alloc(gmm, GMM_F32, 1, x.shape, &opts, &weight));
	check(gmm_tensor_alloc(gmm, GMM_F32, 1, x.shape, &opts, &kv));
	check(gmm_copy(stream, &weight, &x));
#define run_something_else() assert(gmm_arena_check(arena) == -ENXIO)
#include "sleep.inc"
	assert(element(&weight, 5) == 1 && gmm_arena_check(arena) == -ENODATA);
}
