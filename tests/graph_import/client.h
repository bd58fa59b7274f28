/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A program that captures its own graphs with the driver API, and has only their memory from gmm.
 * Its tests start again with the recorder preloaded. For word i of a batch, a step computes
 *
 *	y[i] = 2 * x[i] * w[i % WIDTH] + bias[i % WIDTH] + steps++
 */
#ifndef CLIENT_H
#define CLIENT_H

#include <cuda.h>
#include <err.h>

#include "../lib/support.h"
#include "import_kernels.h"

#define ROW (WIDTH * sizeof(uint32_t))
#define MAX_BATCH 32
#define WEIGHT_PATTERN 7
#define BIAS_PATTERN 8
#define FIRST_STEP 1000
#define SHARED_BYTES (56 << 10)
#define PRIORITY (-1)

#define CU(call)                                                                          \
	do {                                                                              \
		CUresult result_ = (call);                                                \
                                                                                          \
		if (result_)                                                              \
			errx(1, "%s:%d: %s gave %d", __FILE__, __LINE__, #call, result_); \
	} while (0)

struct client {
	struct rig rig;
	struct gmm_arena *arena;
	CUcontext context;
	CUstream stream;
	CUmodule module;
	CUlibrary library;
	CUfunction weigh, count;
	CUkernel finish;
	bool programmatic; /* the GPU has such edges */

	/* All in the arena. Only @table points at @bias. */
	struct gmm_tensor w, bias, table, steps, work;
};

/* The indices of a step's bindings. @X and @OUT are typed and on the host; @OUT is a copy of @Y. */
enum {
	X,
	Y,
	OUT,
	W,
	STEPS,
	NR_BINDINGS
};

struct step {
	size_t bytes; /* of a batch */
	struct gmm_tensor tensors[NR_BINDINGS];
	struct gmm_graph *graph;
};

void client_open(struct client *c);
void client_close(struct client *c);

struct gmm_tensor in_arena(struct client *c, size_t bytes, const char *label, uint32_t flags);
CUdeviceptr pointer(struct client *c, struct gmm_tensor tensor);

void begin_capture(struct client *c);
CUgraph end_capture(struct client *c);
void queue_count(struct client *c, CUdeviceptr steps, uint64_t unused);
/* Ends the capture. */
int import(struct client *c, const struct gmm_list *bindings, const struct gmm_import_opts *opts,
	   struct gmm_graph **out);

/* With pattern 1 in its input. */
struct step capture_step(struct client *c, unsigned int batch);
/* Its two halves, between which the caller ends the capture. */
struct step queue_step(struct client *c, unsigned int batch);
int import_step(struct client *c, CUgraph graph, struct step *step);
/* Whether @y holds what a step makes of pattern @x when @steps have gone before. */
bool is_result(struct rig *rig, const struct gmm_tensor *y, uint32_t x, uint32_t steps);

/* Runs the loader with these arguments and without the recorder, and gives its exit status. */
int run_loader(const char *setting, const char *graphs, const char *weights, const char *out);

#define CLIENT_FIXTURE(name)                 \
	FIXTURE(name)                        \
	{                                    \
		struct client client;        \
	};                                   \
	FIXTURE_SETUP(name)                  \
	{                                    \
		client_open(&self->client);  \
	}                                    \
	FIXTURE_TEARDOWN(name)               \
	{                                    \
		client_close(&self->client); \
		scratch_remove();            \
		EXPECT_FALSE(leaked());      \
	}

#define CLIENT (&self->client)
#undef RIG
#undef GMM
#undef STREAM
#define RIG (&self->client.rig)
#define GMM (self->client.rig.gmm)
#define STREAM (self->client.rig.stream)
#define ROLES(...) GMM_OPTS(gmm_import_opts, .roles = (const uint32_t[]){ __VA_ARGS__ })

#endif /* CLIENT_H */
