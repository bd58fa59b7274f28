/* SPDX-License-Identifier: MIT */
/*
 * A job is one or more operations with their ids resolved: commands for the device, and a hold on
 * every storage and registration that those point into. An eager operation is a job of its own; a
 * graph keeps one job for all its launches.
 *
 * One thread builds it. A graph's job is then constant but for @reads, which its lock guards, so it
 * can be in flight many times at once.
 *
 * Ids are checked when the job is built, and adopted ones again just before the CPU touches their
 * memory and after the job has finished. gmm_stream_sync() reports what those later checks find.
 */
#ifndef STREAM_JOB_H
#define STREAM_JOB_H

#include "adopt/region.h"
#include "core/vec.h"
#include "stream/op.h"
#include "stream/unwritten.h"

/* An id and an offset, resolved. */
struct resolved_operand {
	struct storage *storage;
	char *addr;
};

struct tracked {
	struct storage *storage;
	uint64_t handle; /* as it was when the job was built */
};

struct written {
	struct storage *storage; /* invalid after job_set_fences() */
	uint64_t start, end;
};

struct job {
	struct gmm *gmm;
	struct queue *queue; /* NULL if it is to be replayed */
	_Atomic size_t refs;
	struct batch batch;
	VEC(struct command) commands;
	VEC(struct storage *) held;
	VEC(struct registration *) registrations;

	/* Subsets of @held: all that a launch has to visit. */
	VEC(struct written) written;
	VEC(struct tracked) tracked; /* by slot once it is sealed, unless they are few */
	VEC(struct tracked)
	driver_checked; /* validated by the driver or another context */
	VEC(struct arena_read) reads; /* of memory that may be unwritten */
	_Atomic uint64_t valid_epoch; /* an epoch at which all of @tracked were valid, plus 1 */
};

int job_create(struct gmm *gmm, struct queue *queue, struct job **out);
/* Holds a storage that must be awake, and have @extent bytes at @offset. */
int job_hold(struct job *job, gmm_id id, uint64_t offset, uint64_t extent,
	     struct resolved_operand *resolved);
/* Notes that the job reads a held storage, for job_check_reads(). See struct arena_read. */
int job_add_read(struct job *job, struct storage *s, uint64_t start, uint64_t size, bool whole);
/* Returns -ENODATA if it would read what a sleep has discarded. Forgets the reads otherwise. */
int job_check_reads(struct job *job);
/* @bindings is NULL unless @op is a graph's. */
int job_add(struct job *job, const struct op *op, const struct gmm_tensor *bindings);
/* For job_add(): resolves operands @index and @index + 1, which must not overlap. */
int job_resolve_pair(struct job *job, const struct op *op, size_t index,
		     const struct gmm_tensor *bindings, struct resolved_operand *dst,
		     struct resolved_operand *src);
int job_add_casts(struct job *job, const struct op *op, const struct gmm_tensor *bindings);
/* Prepares the job for submission. Nothing may be added afterwards. */
int job_seal(struct job *job);

/* Replaces the holds of a submitted eager job with @fence, where it can. */
void job_set_fences(struct job *job, struct fence fence);
void job_put(struct job *job);

static inline struct job *job_get(struct job *job)
{
	job->refs++;
	return job;
}

/* Returns -ESTALE if adopted memory has changed, 1 if a registration needs renewing, or 0. */
int job_verify(struct job *job);
/* Returns whether the job uses any memory of @s, under any id. */
bool job_uses(const struct job *job, const struct storage *s);
bool job_writes(const struct job *job, uint64_t start, uint64_t end);

#endif /* STREAM_JOB_H */
