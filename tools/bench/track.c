// SPDX-License-Identifier: MIT
/*
 * Prints the nanoseconds of each round as JSON, for track.py.
 *
 * All caches get the same ranges in the same random order, on one context
 * shared by all threads, and registering costs none of them anything.
 *
 * Each thread has its own half of the ranges.
 */
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>

#include "rounds.h"
#include "track.h"

#define HITS 1000000
#define CHECKS 50000000
#define MAX_THREADS 2
#define RANGE_SIZE ((size_t)64 << 10)
/* A gap keeps UCX from merging neighbours into one region. */
#define RANGE_STRIDE (2 * RANGE_SIZE)

static struct gmm *gmm;
static ucs_rcache_t *rcache;
static struct gmm_rcache *with_callbacks;
static unsigned long ucx_registrations, gmm_registrations;
static char *arena;

static ucs_status_t ucx_register(void *context, ucs_rcache_t *cache, void *arg,
				 ucs_rcache_region_t *region, uint16_t flags)
{
	ucx_registrations++;
	return UCS_OK;
}

static void ucx_deregister(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
}

static void ucx_dump(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *buf,
		     size_t max)
{
	*buf = '\0';
}

static void ucx_open(void)
{
	static const ucs_rcache_ops_t ops = { .mem_reg = ucx_register,
					      .mem_dereg = ucx_deregister,
					      .dump_region = ucx_dump };
	ucs_rcache_params_t params = {
		.region_struct_size = sizeof(ucs_rcache_region_t),
		.ucm_events = UCM_EVENT_VM_UNMAPPED,
		.ops = &ops,
		.flags = UCS_RCACHE_FLAG_NO_PFN_CHECK,
		.max_regions = -1,
		.max_size = -1,
		.max_unreleased = -1,
		.alignment = 4096,
		.max_alignment = 4096,
	};

	need(ucs_rcache_create(&params, "bench", NULL, &rcache) == UCS_OK, "no UCX cache");
}

static void hit_ucx(char *addr)
{
	ucs_rcache_region_t *region;

	need(ucs_rcache_get(rcache, addr, RANGE_SIZE, PROT_READ | PROT_WRITE, NULL, &region) ==
		     UCS_OK,
	     "UCX refused a range");
	ucs_rcache_region_put(rcache, region);
}

static void hit_gmm(char *addr)
{
	gmm_id id;

	need(!gmm_adopt(gmm, addr, RANGE_SIZE, NULL, &id) && !gmm_free(gmm, id),
	     "gmm refused a range");
}

static int gmm_register(void *arg, struct gmm_registration *registration)
{
	gmm_registrations++;
	return 0;
}

static void gmm_deregister(void *arg, const struct gmm_registration *registration)
{
}

static void hit_callbacks(char *addr)
{
	const struct gmm_registration *registration;

	need(!gmm_rcache_get(with_callbacks, addr, RANGE_SIZE, PROT_READ | PROT_WRITE,
			     &registration),
	     "gmm refused a range");
	gmm_rcache_put(with_callbacks, registration);
}

/* Threads use buffers of their own, as those of a data loader do. */
struct worker {
	pthread_t thread;
	void (*hit)(char *addr);
	size_t first, count;
};

static void *run_worker(void *arg)
{
	const struct worker *worker = arg;
	uint64_t state = worker->first + 1;

	for (int i = 0; i < HITS; i++) {
		state = state * 6364136223846793005 + 1442695040888963407;
		worker->hit(arena +
			    (worker->first + ((state >> 32) * worker->count >> 32)) * RANGE_STRIDE);
	}
	return NULL;
}

static double time_hits(void (*hit)(char *), size_t ranges, size_t threads)
{
	struct worker workers[MAX_THREADS];
	double start = now();

	for (size_t i = 0; i < threads; i++) {
		workers[i] = (struct worker){ .hit = hit, ranges / threads * i, ranges / threads };
		need(!pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]),
		     "no thread");
	}
	for (size_t i = 0; i < threads; i++)
		pthread_join(workers[i].thread, NULL);
	return (now() - start) / HITS;
}

static void bench_cache(size_t ranges, size_t threads)
{
	static void (*const hits[])(char *) = { hit_gmm, hit_callbacks, hit_ucx };
	double ns[3][ROUNDS];
	unsigned long ioctls;

	ucx_open();
	need(!gmm_rcache_create(GMM_OPTS(gmm_rcache_opts, .reg = gmm_register,
					 .dereg = gmm_deregister, .max_bytes = UINT64_MAX),
				&with_callbacks),
	     "no cache");
	for (int side = 0; side < 3; side++)
		for (size_t i = 0; i < ranges; i++)
			hits[side](arena + i * RANGE_STRIDE);
	ioctls = fake_module_ioctls;

	for (int i = 0; i < ROUNDS; i++)
		for (int side = 0; side < 3; side++)
			ns[side][i] = time_hits(hits[side], ranges, threads);
	need(ioctls == fake_module_ioctls && ucx_registrations == ranges &&
		     gmm_registrations == ranges,
	     "not every call was a hit");
	print_rounds("{", "adopt", ns[0]);
	print_rounds(", ", "callbacks", ns[1]);
	print_rounds(", ", "ucx", ns[2]);
}

static double time_calls(int (*call)(struct gmm *, gmm_id), gmm_id id)
{
	double start = now();
	int failed = 0;

	for (int i = 0; i < CHECKS; i++)
		failed |= call(gmm, id);
	need(!failed, "a check failed");
	return (now() - start) / CHECKS;
}

static void bench_check(void)
{
	double empty[ROUNDS], owned[ROUNDS], adopted[ROUNDS];
	gmm_id ids[2];

	need(!gmm_alloc(gmm, 1, NULL, &ids[0]) && !gmm_adopt(gmm, arena, 1, NULL, &ids[1]),
	     "no storage");
	for (int i = 0; i < ROUNDS; i++) {
		empty[i] = time_calls(empty_call, ids[0]);
		owned[i] = time_calls(gmm_check, ids[0]);
		adopted[i] = time_calls(gmm_check, ids[1]);
	}
	print_rounds("{", "empty", empty);
	print_rounds(", ", "owned", owned);
	print_rounds(", ", "adopted", adopted);
}

int main(int argc, char **argv)
{
	int cache = argc == 4 && !strcmp(argv[1], "cache");
	size_t ranges = cache ? strtoul(argv[2], NULL, 10) : 1;
	size_t threads = cache ? strtoul(argv[3], NULL, 10) : 1;

	if ((!cache && (argc != 2 || strcmp(argv[1], "check") != 0)) || !threads ||
	    threads > MAX_THREADS || ranges < threads) {
		fprintf(stderr, "Usage: track cache RANGES THREADS | track check\n");
		return 2;
	}
	arena = mmap(NULL, ranges * RANGE_STRIDE, PROT_READ | PROT_WRITE,
		     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	need(arena != MAP_FAILED, "no address space");
	need(!gmm_open(GMM_OPTS(gmm_opts, .device = "host", .flags = GMM_OPEN_REQUIRE_MODULE,
				.cache_bytes = UINT64_MAX),
		       &gmm),
	     "no context");
	if (cache)
		bench_cache(ranges, threads);
	else
		bench_check();
	puts("}");
	return 0;
}
