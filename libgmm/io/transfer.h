/* SPDX-License-Identifier: MIT */
/*
 * Copies between a GPU and staging buffers, for loads and saves. Each worker thread has two
 * buffers, and does the I/O of one while the other is copied.
 */
#ifndef IO_TRANSFER_H
#define IO_TRANSFER_H

#include "alloc/alloc.h"
#include "core/vec.h"

/* The copies of one staging buffer. All zeroes is an idle transfer; free() @commands.at. */
struct transfer {
	VEC(struct command) commands;
	struct batch batch;
	uint64_t ticket;
};

/* Submits the commands, if there are any. transfer_wait() must follow, also on failure. */
int transfer_submit(struct transfer *transfer, struct queue *queue);
/* Waits for the submitted commands, and empties the list. */
int transfer_wait(struct transfer *transfer, struct queue *queue);

/*
 * Allocates @size bytes for each of *@workers, and @extra more. Halves *@workers until that fits.
 * Must not run on a worker thread, since it can wait for work that needs those.
 */
int transfer_alloc_staging(struct gmm *gmm, enum gmm_place place, size_t size, size_t extra,
			   size_t *workers, struct block **out);

#endif /* IO_TRANSFER_H */
