/* SPDX-License-Identifier: MIT */
/* An input is a tensor's memory, read as the row-major bytes that a file holds. */
#ifndef SAVE_GATHER_H
#define SAVE_GATHER_H

#include "stream/job.h"

struct tensor_input {
	const char *addr;
	uint64_t extent; /* bytes from @addr to the end of its last element */
	bool on_gpu;
	uint8_t dtype;
	uint8_t ndim; /* 0 if it is dense; else merged as in struct cast */
	uint64_t shape[GMM_MAX_DIMS], strides[GMM_MAX_DIMS];
};

/*
 * Waits for the work on @tensor, and sets *@bytes to its dense size. @job has no commands: it holds
 * the storage, and detects if adopted memory is remapped.
 */
int gather_hold(struct job *job, const struct gmm_tensor *tensor, struct tensor_input *input,
		uint64_t *bytes);

/* Fails if a stream has failed. Call it before reading the held inputs. */
int gather_check_streams(struct job *job);
/* Fails if adopted memory has been remapped. Call it after reading the held inputs. */
int gather_check_intact(struct job *job);

/* Makes the casts that copy whole elements of a strided input. Returns how many. */
#define GATHER_CASTS (2 * GMM_MAX_DIMS)
size_t gather_casts(const struct tensor_input *input, uint64_t from, uint64_t size, char *dst,
		    struct cast casts[GATHER_CASTS]);

/* Copies from an input in host memory. */
void gather_read(const struct tensor_input *input, uint64_t from, uint64_t size, char *dst);

#endif /* SAVE_GATHER_H */
