// SPDX-License-Identifier: MIT
/*
 * Times the pool and jemalloc, and prints JSON for pool.py.
 *
 * Both allocators get the same sizes in the same order, and neither's memory is
 * touched. All threads share one gmm context.
 *
 * Sizes that do not repeat bypass the per-thread cache, so two threads take turns at the pool's
 * lock. A thread that keeps finding it held backs off, for up to 128 microseconds, so that the free
 * lists stay in one core's cache.
 */
#include <pthread.h>
#include <string.h>

#include <jemalloc/jemalloc.h>

#include "mix.h"
#include "rounds.h"

#define PAIRS 200000
#define MAX_THREADS 2
#define SIZES 4096
#define LIVE 16

/* Makes jemalloc keep freed memory, as a pool does. By default it purges, which is far slower. */
const char *malloc_conf = "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0";

static struct gmm *gmm;

struct allocator {
	uint64_t (*alloc)(size_t size);
	void (*free)(uint64_t handle);
};

static uint64_t alloc_gmm(size_t size)
{
	gmm_id id;

	need(!gmm_alloc(gmm, size, NULL, &id), "gmm refused an allocation");
	return id;
}

static void free_gmm(uint64_t id)
{
	need(!gmm_free(gmm, id), "gmm refused a free");
}

static uint64_t alloc_jemalloc(size_t size)
{
	void *addr = mallocx(size, 0);

	need(addr != NULL, "jemalloc refused an allocation");
	return (uintptr_t)addr;
}

static void free_jemalloc(uint64_t addr)
{
	dallocx((void *)(uintptr_t)addr, 0);
}

static const struct allocator ours = { alloc_gmm, free_gmm };
static const struct allocator theirs = { alloc_jemalloc, free_jemalloc };

struct worker {
	pthread_t thread;
	pthread_barrier_t *start;
	size_t live, sizes[SIZES];
	double ns[2][ROUNDS];
};

/* Each allocation replaces the oldest of those that are live. */
static double time_pairs(const struct allocator *allocator, const struct worker *worker)
{
	uint64_t handles[LIVE];
	size_t oldest = 0;
	double start;

	for (size_t i = 0; i < worker->live; i++)
		handles[i] = allocator->alloc(worker->sizes[i]);
	pthread_barrier_wait(worker->start);
	start = now();
	for (size_t i = 0; i < PAIRS; i++) {
		allocator->free(handles[oldest]);
		handles[oldest] = allocator->alloc(worker->sizes[i % SIZES]);
		oldest = oldest + 1 < worker->live ? oldest + 1 : 0;
	}
	start = now() - start;
	pthread_barrier_wait(worker->start);
	for (size_t i = 0; i < worker->live; i++)
		allocator->free(handles[i]);
	return start / PAIRS;
}

/* The first round warms up, and is overwritten. */
static void *run_worker(void *arg)
{
	struct worker *worker = arg;

	for (int i = 0; i <= ROUNDS; i++) {
		worker->ns[0][i % ROUNDS] = time_pairs(&ours, worker);
		worker->ns[1][i % ROUNDS] = time_pairs(&theirs, worker);
	}
	return NULL;
}

/* @size 0 means random sizes, with LIVE of them live. A round takes its slowest thread's time. */
static void bench_speed(size_t size, size_t threads)
{
	static struct worker workers[MAX_THREADS];
	double ns[2][ROUNDS] = {};
	pthread_barrier_t start;
	uint64_t seed = 1;

	need(!gmm_open(GMM_OPTS(gmm_opts, .flags = GMM_OPEN_NO_MODULE), &gmm), "no context");
	pthread_barrier_init(&start, NULL, threads);
	for (struct worker *worker = workers; worker < workers + threads; worker++) {
		worker->start = &start;
		worker->live = size ? 1 : LIVE;
		for (size_t i = 0; i < SIZES; i++)
			worker->sizes[i] = size ? size : log_uniform(&seed, 64 << 10, 64 << 20);
		need(!pthread_create(&worker->thread, NULL, run_worker, worker), "no thread");
	}
	for (struct worker *worker = workers; worker < workers + threads; worker++) {
		pthread_join(worker->thread, NULL);
		for (int side = 0; side < 2; side++)
			for (int i = 0; i < ROUNDS; i++)
				ns[side][i] = fmax(ns[side][i], worker->ns[side][i]);
	}
	print_rounds("{", "gmm", ns[0]);
	print_rounds(", ", "jemalloc", ns[1]);
	gmm_close(gmm);
}

static void bench_waste(void)
{
	printf("{\"reserved\": [");
	for (int run = 1; run <= MIX_RUNS; run++) {
		double ratio;

		need(!gmm_open(NULL, &gmm) && !mix_run(gmm, NULL, run, &ratio), "the mix failed");
		gmm_close(gmm);
		printf("%f%s", ratio, run < MIX_RUNS ? ", " : "]");
	}
}

int main(int argc, char **argv)
{
	int speed = argc == 4 && !strcmp(argv[1], "speed");
	size_t threads = speed ? strtoul(argv[3], NULL, 10) : 1;

	if ((!speed && (argc != 2 || strcmp(argv[1], "waste") != 0)) || !threads ||
	    threads > MAX_THREADS) {
		fprintf(stderr, "Usage: pool speed BYTES THREADS | pool waste\n");
		return 2;
	}
	if (speed)
		bench_speed(strtoul(argv[2], NULL, 10), threads);
	else
		bench_waste();
	puts("}");
	return 0;
}
