/* SPDX-License-Identifier: MIT */
/*
 * A *job* is operations with their ids resolved: commands for the device, and a
 * hold on every storage and registration that those point into. An eager
 * operation is a job of its own; a graph keeps one for all its launches.
 *
 * It is built by one thread. A graph's then never changes, so it can be in flight
 * any number of times.
 */
#ifndef STREAM_JOB_H
#define STREAM_JOB_H

#include "core/vec.h"
#include "pool/heap.h"
#include "stream/op.h"
#include "adopt/registration.h"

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
	struct storage *storage; /* of no use once the job is stamped */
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
	driver_checked; /* only the driver, or another context, can vouch for these */
	_Atomic uint64_t valid_epoch; /* an epoch at which all of @tracked were valid, plus 1 */
};

int job_create(struct gmm *gmm, struct queue *queue, struct job **out);
/* Holds a storage that must have @extent bytes at @offset. */
int job_hold(struct job *job, gmm_id id, uint64_t offset, uint64_t extent,
	     struct resolved_operand *resolved);
/* @bindings is NULL unless @op is a graph's. */
int job_add(struct job *job, const struct op *op, const struct gmm_tensor *bindings);
/* Parts of that. */
int job_resolve_pair(struct job *job, const struct op *op, size_t index,
		     const struct gmm_tensor *bindings, struct resolved_operand *dst,
		     struct resolved_operand *src);
int job_add_casts(struct job *job, const struct op *op, const struct gmm_tensor *bindings);
int job_seal(struct job *job);

/* Trades the holds of an eager job, once it is submitted, for stamps where it can. */
void job_set_fences(struct job *job, struct fence fence);
void job_put(struct job *job);

static inline struct job *job_get(struct job *job)
{
	job->refs++;
	return job;
}

/* Returns -ESTALE if adopted memory has changed, 1 if a registration needs renewing, or 0. */
int job_verify(struct job *job);
/* Does it use any memory of @s, under whichever id? */
bool job_uses(const struct job *job, const struct storage *s);
bool job_writes(const struct job *job, uint64_t start, uint64_t end);

#endif /* STREAM_JOB_H */
