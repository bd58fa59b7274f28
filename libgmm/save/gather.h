/* SPDX-License-Identifier: MIT */
/* An *input* is a tensor's memory, seen as the row-major bytes that a file holds. */
#ifndef SAVE_GATHER_H
#define SAVE_GATHER_H

#include "stream/job.h"

struct input {
	const char *addr;
	uint64_t extent; /* from there to the end of its last element */
	bool on_gpu;
	uint8_t dtype;
	uint8_t ndim; /* 0 if it is dense; else merged as in struct cast */
	uint64_t shape[GMM_MAX_DIMS], strides[GMM_MAX_DIMS];
};

/*
 * Waits for the work on @tensor, and gives its size when dense. @job runs nothing:
 * it holds the storage, and tells afterwards if adopted memory has moved.
 */
int input_hold(struct job *job, const struct gmm_tensor *tensor, struct input *input,
	       uint64_t *bytes);

/* The first comes before held inputs are read, the second afterwards. */
int inputs_ready(struct job *job);
int inputs_intact(struct job *job);

/* The casts that copy some whole elements of an input that is not dense. Returns how many. */
#define INPUT_CASTS (2 * GMM_MAX_DIMS)
size_t input_casts(const struct input *input, uint64_t from, uint64_t size, char *dst,
		   struct cast casts[INPUT_CASTS]);

/* Copies from an input that is not on a GPU. */
void input_read(const struct input *input, uint64_t from, uint64_t size, char *dst);

#endif /* SAVE_GATHER_H */
