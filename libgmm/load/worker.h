/* SPDX-License-Identifier: MIT */
/*
 * The chunks that the targets need are dealt out in *stretches*, which are
 * contiguous in a file, to *lanes*, which are threads. A lane reads a cold stretch
 * with one call, and a warm one in steps that it verifies in the CPU's cache.
 *
 * A chunk that is warm, and wanted as it is in host memory, is read in place.
 * Others go through a *slot* of the ring. For a GPU a lane has two, so that one is
 * being copied from while the other is filled.
 */
#ifndef LOAD_WORKER_H
#define LOAD_WORKER_H

#include "load/pipeline.h"

#define SLOT_SIZE (4 * MIB)
/* Enough for direct I/O on any device with blocks of up to a page. */
#define DIRECT_ALIGN (4 * KIB)
#define MAX_PIECES 512

/* One chunk of a target. */
struct piece {
	const struct target *target;
	uint64_t offset; /* in the entry's data */
	size_t size;
};

struct stretch {
	struct shard *shard;
	uint64_t start; /* in the file */
	size_t size;
	size_t count;
	struct piece pieces[MAX_PIECES];
};

struct reading {
	struct gmm *gmm;
	const struct gmm_load_opts *opts;
	const struct target *targets;
	size_t count;
	bool deliver; /* or only verify */
	bool cold; /* some may have to come from the device */

	struct queue *queue; /* NULL if nothing goes to a GPU */
	enum memory_kind ring_memory;
	char *ring;
	size_t lane_bytes, slot_bytes;

	pthread_mutex_t lock; /* guards the rest, and is held across the callback */
	size_t next_target;
	uint64_t next_offset;
	uint64_t done, total;
	bool stopped;
};

/* False if there is no more to do. */
bool take_stretch(struct reading *r, struct stretch *stretch);
int report_progress(struct reading *r, uint64_t bytes);
void stop_reading(struct reading *r);

int run_lane(void *reading, size_t lane);

/* What a piece puts in its target: where, and how many bytes. */
uint64_t piece_output(const struct piece *piece, uint64_t *offset);

/* Whether these bytes of a file are in the page cache, judging by one of them. */
enum warmth {
	WARM,
	COLD,
	UNKNOWN,
};

enum warmth probe_warmth(const struct shard *shard, uint64_t start, uint64_t size);
/* Reads aligned bytes past the page cache, at least @need of them. False if that is refused. */
bool read_direct(struct shard *shard, char *buf, uint64_t start, size_t need);

#endif /* LOAD_WORKER_H */
