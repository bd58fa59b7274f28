// SPDX-License-Identifier: MIT
/* Opens and closes a context. This is the only code that knows all of its parts. */
#include <string.h>

#include "adopt/region.h"
#include "alloc/alloc.h"
#include "context/hooks.h"
#include "context/peers.h"
#include "core/limits.h"
#include "core/opts.h"
#include "load/load.h"
#include "storage/id.h"
#include "storage/tcache.h"
#include "stream/use.h"
#include "trace/trace.h"

#define MAX_THREADS 1024

static int atfork_error;

static void register_fork_handlers(void)
{
	atfork_error = id_init() ?: peers_init();
}

static int init_process(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, register_fork_handlers);
	return atfork_error ? no_memory() : 0;
}

static int read_opts(struct gmm_opts *opts, const struct gmm_opts *theirs)
{
	const uint32_t module_flags = GMM_OPEN_REQUIRE_MODULE | GMM_OPEN_NO_MODULE;
	int ret = opts_read(opts, theirs);

	if (!ret)
		ret = check_flags(opts->flags, module_flags | GMM_OPEN_DONTFORK |
						       GMM_OPEN_EXPORTABLE | GMM_OPEN_RDMA);
	if (ret)
		return ret;
	if ((opts->flags & module_flags) == module_flags)
		return fail(-EINVAL,
			    "GMM_OPEN_REQUIRE_MODULE and GMM_OPEN_NO_MODULE cannot be combined");
	if (opts->threads > MAX_THREADS)
		return fail(-EINVAL, "%u threads; the limit is %d", opts->threads, MAX_THREADS);
	if (!opts->threads)
		opts->threads = min_u64(limits_cpus(), MAX_THREADS);
	return 0;
}

static unsigned int debug_flag(const char *word, size_t length)
{
	/* In the order of their bits. */
	static const char *const words[] = { "nocache", "verify" };

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		if (length == strlen(words[i]) && !strncmp(word, words[i], length))
			return 1U << i;
	return 0;
}

/* An unknown option is an error, or a typo would silently leave a check off. */
static int read_debug(unsigned int *debug)
{
	const char *at = getenv("GMM_DEBUG");

	while (at && *(at += strspn(at, ", "))) {
		int length = strcspn(at, ", ");

		if (!debug_flag(at, length))
			return fail(
				-EINVAL,
				"GMM_DEBUG has the unknown option \"%.*s\"; choose nocache or verify",
				length, at);
		*debug |= debug_flag(at, length);
		at += length;
	}
	return 0;
}

/*
 * A cached registration can make the application's own CUDA copies see old pages, so with a GPU the
 * cache is opt-in.
 */
static uint64_t cache_budget(const struct device *device, uint64_t asked)
{
	return asked || device->is_gpu ? asked : limits_memory() / 8;
}

static int open_parts(struct gmm *gmm, const struct gmm_opts *opts)
{
	int ret = read_debug(&gmm->debug);

	if (ret)
		return ret;
	if (!(opts->flags & GMM_OPEN_NO_MODULE)) {
		ret = track_open(&gmm->tracker);
		if (ret && (opts->flags & GMM_OPEN_REQUIRE_MODULE))
			return ret;
	}

	ret = workers_create(opts->threads, &gmm->workers);
	if (!ret)
		ret = device_open(opts->device, gmm->workers, &gmm->device);
	if (ret)
		return ret;

	gmm->counters = counters_open(gmm->device->name);
	ret = region_table_create(gmm, cache_budget(gmm->device, opts->cache_bytes), &gmm->regions);
	if (!ret)
		ret = pool_create(gmm, GMM_HOST, opts->flags, &gmm->pools[GMM_HOST]);
	if (!ret)
		ret = pool_create(gmm, GMM_DEVICE, opts->flags, &gmm->pools[GMM_DEVICE]);
	return ret ? ret : tcache_create(&gmm->tcache);
}

int gmm_open(const struct gmm_opts *theirs, struct gmm **out)
{
	struct gmm_opts opts = {};
	struct gmm *gmm;
	int ret;

	if (!out)
		return fail_null();
	ret = read_opts(&opts, theirs) ?: init_process();
	if (ret)
		return ret;

	gmm = calloc(1, sizeof(*gmm));
	if (!gmm)
		return no_memory();
	gmm->forks = context_forks;
	pthread_mutex_init(&gmm->observer_lock, NULL);
	pthread_mutex_init(&gmm->lock, NULL);
	list_init(&gmm->children);
	list_init(&gmm->loaders);
	list_init(&gmm->kernels);
	list_init(&gmm->images);
	gmm->shrinkers[SHRINKER_STREAMS] = stream_shrink;
	gmm->shrinkers[SHRINKER_TCACHE] = tcache_shrink;

	ret = open_parts(gmm, &opts) ?: trace_record_from_env();
	if (ret) {
		gmm_close(gmm);
		return ret;
	}
	peers_add(gmm);
	*out = gmm;
	return 0;
}

void gmm_close(struct gmm *gmm)
{
	if (!gmm || context_inherited(gmm))
		return;

	load_close_loaders(gmm);
	if (gmm->regions)
		region_stop_reaper(gmm->regions);
	stream_stop_all(gmm);
	/* Not earlier: a thread that cannot find a context assumes that it has no work left. */
	peers_remove(gmm);
	while (!list_empty(&gmm->children)) {
		struct context_child *child =
			list_first(&gmm->children, struct context_child, link);

		child->destroy(child);
	}
	kernel_destroy_all(gmm);
	alloc_free_shared(gmm);

	tcache_destroy(gmm);
	stream_destroy_all(gmm);
	id_forget(gmm, use_free_all);
	call_trace_hook(context_closed, gmm);
	region_table_destroy(gmm->regions);
	pool_destroy(gmm->pools[GMM_DEVICE]);
	pool_destroy(gmm->pools[GMM_HOST]);
	device_put(gmm->device);
	counters_close(gmm->counters);
	workers_destroy(gmm->workers);
	track_close(&gmm->tracker);
	free(gmm);
}

int gmm_query(struct gmm *gmm, struct gmm_info *theirs)
{
	struct gmm_info info = {};
	int ret = context_check(gmm);

	if (ret)
		return ret;
	info.device = gmm->device->name;
	info.model = gmm->device->model;
	info.threads = workers_count(gmm->workers);
	info.module_abi = gmm->tracker.slots ? gmm->tracker.info.abi : 0;
	return info_write(theirs, &info);
}
