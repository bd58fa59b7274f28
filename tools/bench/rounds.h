/* SPDX-License-Identifier: MIT */
/* What the benchmarks in C share: they time rounds, and print those as JSON. */
#ifndef BENCH_ROUNDS_H
#define BENCH_ROUNDS_H

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <libgmm.h>

#define ROUNDS 9

static inline void need(int ok, const char *what)
{
	if (ok)
		return;
	fprintf(stderr, "bench: %s (%s)\n", what, gmm_last_error());
	exit(EXIT_FAILURE);
}

static inline double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

static inline void print_rounds(const char *before, const char *name, const double *ns)
{
	printf("%s\"%s\": [", before, name);
	for (int i = 0; i < ROUNDS; i++)
		printf("%f%s", ns[i], i + 1 < ROUNDS ? ", " : "]");
}

#endif /* BENCH_ROUNDS_H */
