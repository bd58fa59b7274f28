/* SPDX-License-Identifier: MIT */
/* Kernels and their images. Both last as long as their context, and never change. */
#ifndef STREAM_KERNEL_H
#define STREAM_KERNEL_H

#include "context/context.h"

#define KERNEL_ARGS_MAX 4000

struct image {
	struct list link;
	void *module; /* on a GPU */
	size_t size;
	char bytes[] __attribute__((aligned(16))); /* and a NUL, which PTX needs */
};

struct gmm_kernel {
	struct list link;
	struct gmm *gmm;
	char *name;
	bool registered; /* by the application; otherwise it came out of a graph file */
	bool host_call;
	uint32_t grain;
	void (*host)(const void *args, uint64_t begin, uint64_t end);
	struct image *image; /* may be NULL on the host backend */
	void *function; /* on a GPU */
	size_t args_size, nr_params;
	struct gmm_param params[];
};

/* Makes the checks of @def that need no context. */
int kernel_check_def(const struct gmm_kernel_def *def);
/* Finds or creates the kernel that a graph file describes. @def has no host function. */
int kernel_import(struct gmm *gmm, const struct gmm_kernel_def *def, struct gmm_kernel **out);
/* Finds or loads an image from a graph file. */
int kernel_import_image(struct gmm *gmm, const void *bytes, size_t size, struct image **out);
void kernel_destroy_all(struct gmm *gmm);

#endif /* STREAM_KERNEL_H */
