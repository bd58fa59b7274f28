// SPDX-License-Identifier: MIT
/*
 * Prints figures as JSON, for pool.py.
 *
 * Both allocators get the same sizes in the same order, and neither's memory is
 * touched. All threads share one gmm context.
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

/* Like a pool, jemalloc is to keep what is freed. By default it purges, which is far slower. */
const char *malloc_conf = "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0";

static struct gmm *gmm;

struct allocator {
	uint64_t (*alloc)(size_t size);
	void (*free)(uint64_t name);
};

static uint64_t alloc_ours(size_t size)
{
	gmm_id id;

	need(!gmm_alloc(gmm, size, NULL, &id), "gmm refused an allocation");
	return id;
}

static void free_ours(uint64_t id)
{
	need(!gmm_free(gmm, id), "gmm refused a free");
}

static uint64_t alloc_theirs(size_t size)
{
	void *addr = mallocx(size, 0);

	need(addr != NULL, "jemalloc refused an allocation");
	return (uintptr_t)addr;
}

static void free_theirs(uint64_t addr)
{
	dallocx((void *)(uintptr_t)addr, 0);
}

static const struct allocator ours = { alloc_ours, free_ours };
static const struct allocator theirs = { alloc_theirs, free_theirs };

struct lane {
	pthread_t thread;
	pthread_barrier_t *start;
	size_t live, sizes[SIZES];
	double ns[2][ROUNDS];
};

/* Each allocation replaces the oldest of those that are live. */
static double time_pairs(const struct allocator *allocator, const struct lane *lane)
{
	uint64_t names[LIVE];
	size_t turn = 0;
	double start;

	for (size_t i = 0; i < lane->live; i++)
		names[i] = allocator->alloc(lane->sizes[i]);
	pthread_barrier_wait(lane->start);
	start = now();
	for (size_t i = 0; i < PAIRS; i++) {
		allocator->free(names[turn]);
		names[turn] = allocator->alloc(lane->sizes[i % SIZES]);
		turn = turn + 1 < lane->live ? turn + 1 : 0;
	}
	start = now() - start;
	pthread_barrier_wait(lane->start);
	for (size_t i = 0; i < lane->live; i++)
		allocator->free(names[i]);
	return start / PAIRS;
}

/* The first round warms up, and is overwritten. */
static void *run_lane(void *arg)
{
	struct lane *lane = arg;

	for (int i = 0; i <= ROUNDS; i++) {
		lane->ns[0][i % ROUNDS] = time_pairs(&ours, lane);
		lane->ns[1][i % ROUNDS] = time_pairs(&theirs, lane);
	}
	return NULL;
}

/* @size 0 stands for random sizes, of which LIVE are live. A round is as slow as its slowest. */
static void bench_speed(size_t size, size_t threads)
{
	static struct lane lanes[MAX_THREADS];
	double ns[2][ROUNDS] = {};
	pthread_barrier_t start;
	uint64_t seed = 1;

	need(!gmm_open(GMM_OPTS(gmm_opts, .flags = GMM_OPEN_NO_MODULE), &gmm), "no context");
	pthread_barrier_init(&start, NULL, threads);
	for (struct lane *lane = lanes; lane < lanes + threads; lane++) {
		lane->start = &start;
		lane->live = size ? 1 : LIVE;
		for (size_t i = 0; i < SIZES; i++)
			lane->sizes[i] = size ? size : log_uniform(&seed, 64 << 10, 64 << 20);
		need(!pthread_create(&lane->thread, NULL, run_lane, lane), "no thread");
	}
	for (struct lane *lane = lanes; lane < lanes + threads; lane++) {
		pthread_join(lane->thread, NULL);
		for (int side = 0; side < 2; side++)
			for (int i = 0; i < ROUNDS; i++)
				ns[side][i] = fmax(ns[side][i], lane->ns[side][i]);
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
