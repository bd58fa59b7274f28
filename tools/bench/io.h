/* SPDX-License-Identifier: MIT */
#ifndef BENCH_IO_H
#define BENCH_IO_H

#include <stdbool.h>
#include <stdint.h>

#include "rounds.h"

enum job_option {
	CHECK = 1 << 0, /* compare the bytes afterwards */
	DEVICE = 1 << 1, /* the tensors lie on the GPU */
	DURABLE = 1 << 2, /* wait for the disk */
	DIRECT = 1 << 3, /* with O_DIRECT */
	KEEP = 1 << 4, /* read into new memory, not into reused buffers */
	TOUCH = 1 << 5, /* read from every page that was attached */
	ADD = 1 << 6, /* the shared cache has no entry yet */
	MAP = 1 << 7, /* map the file instead of copying it */
	HASH = 1 << 8, /* a bare read or write computes gmm's checksums */
};

/* A model of @tensors tensors, each of @words F32. */
struct job {
	const char *path;
	size_t tensors;
	int64_t words;
	unsigned int options;
};

static inline uint64_t job_bytes(const struct job *job)
{
	return job->tensors * job->words * sizeof(uint32_t);
}

/* @first counts words from the start of the model. */
void fill_words(uint32_t *words, uint64_t first, uint64_t count);
void check_words(const uint32_t *words, uint64_t first, uint64_t count);

/* Says that all is set up, and waits until the harness has prepared the machine. Returns now(). */
double start(void);

/* Each returns nanoseconds. */
double bare_read(const struct job *job);
double bare_write(const struct job *job);
double bare_copy(const struct job *job);
double bare_upload(const struct job *job);
double bare_download(const struct job *job);

#endif /* BENCH_IO_H */
