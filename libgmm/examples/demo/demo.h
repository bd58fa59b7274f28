/* SPDX-License-Identifier: MIT */
#ifndef DEMO_H
#define DEMO_H

#include <err.h>
#include <stdio.h>
#include <stdlib.h>

#include <libgmm.h>

struct demo {
	struct gmm *gmm;
	struct gmm_stream *stream;
	struct gmm_kernel *leaky_relu;
};

void demo_model(struct demo *demo, char **args);
void demo_capture(struct demo *demo, char **args);
void demo_replay(struct demo *demo, char **args);
void demo_remap(struct demo *demo, char **args);

/* The demo exits at the first error. */
#define die(message) errx(EXIT_FAILURE, "%s", message)
void check(int ret);
void *must(void *allocated);

/* Launches a graph that has a stale binding, and prints the error. */
void expect_refusal(struct demo *demo, struct gmm_graph *graph);

uint64_t bytes_of(const struct gmm_tensor *tensor);
struct gmm_tensor alloc_like(struct demo *demo, const struct gmm_tensor *like, uint32_t dtype,
			     enum gmm_place place, const char *label);
struct gmm_list *load(struct demo *demo, const char *path, enum gmm_place place);
/* The result is valid until the next call. */
const char *path_in(const char *dir, const char *name);

#endif /* DEMO_H */
