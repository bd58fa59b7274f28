/* SPDX-License-Identifier: MIT */
/* What a load is asked for, checked against the checkpoint. */
#ifndef LOAD_REQUEST_H
#define LOAD_REQUEST_H

#include "checkpoint/checkpoint.h"
#include "load/pipeline.h"

/* One tensor that the caller gets. */
struct wish {
	const struct entry *entry; /* by that name */
	const struct entry *source; /* the one with the data */
	struct cut cut;
	/* Its layout, in the file's dtype, within what the cut takes. It is dense unless @partial. */
	struct gmm_tensor tensor;
	uint32_t dtype; /* what gmm_load_opts.dtype makes of it */
	bool partial; /* a view that is no tie, for which all of the source is read */
};

/* Reads the caller's options, and checks what every load needs. */
int load_begin(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
	       const struct gmm_load_opts *theirs, struct gmm_load_opts *opts);

size_t wish_count(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts);
/* For a part of @opts, or else for the tensor @name, or else for the checkpoint's entry @index. */
int wish_make(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts,
	      size_t index, const char *name, struct wish *wish);

/* The same layout for elements of another dtype. */
void tensor_retype(struct gmm_tensor *tensor, uint32_t dtype);

static inline bool same_cut(const struct cut *a, const struct cut *b)
{
	return a->period == b->period && a->start == b->start && a->size == b->size;
}

#endif /* LOAD_REQUEST_H */
