/* SPDX-License-Identifier: MIT */
/* The tensors that a load asks for, checked against the checkpoint. */
#ifndef LOAD_REQUEST_H
#define LOAD_REQUEST_H

#include "checkpoint/checkpoint.h"
#include "load/pipeline.h"

/* One tensor that the caller receives. */
struct load_request {
	const struct entry *entry; /* the one with the requested name */
	const struct entry *source; /* the one with the data */
	struct byte_slice slice;
	/* Its layout within @slice, in the file's dtype. It is dense unless @partial. */
	struct gmm_tensor tensor;
	uint32_t dtype; /* after applying the options */
	bool partial; /* a view that is not tied; @slice is all of @source */
};

/* Reads the caller's options, and checks what every load needs. */
int load_begin(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
	       const struct gmm_load_opts *theirs, struct gmm_load_opts *opts);

/* Refuses a load without parts if it would leave out unsupported tensors. */
int load_check_complete(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts);
size_t load_request_count(const struct gmm_checkpoint *checkpoint,
			  const struct gmm_load_opts *opts);
/* Describes part @index of @opts; without parts, the tensor @name; without that, entry @index. */
int load_request_init(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts,
		      size_t index, const char *name, struct load_request *request);

/* Returns the request's layout with elements of @dtype. */
static inline struct gmm_tensor load_request_layout(const struct load_request *request,
						    uint32_t dtype)
{
	struct gmm_tensor tensor = request->tensor;

	tensor.offset = tensor.offset * gmm_dtype_bits(dtype) / gmm_dtype_bits(tensor.dtype);
	tensor.dtype = dtype;
	return tensor;
}

/* Returns the size of a dense copy of the request's slice, in its dtype. */
static inline uint64_t load_request_bytes(const struct load_request *request)
{
	uint64_t bytes = slice_bytes_before(&request->slice, request->source->size);

	if (request->dtype == request->source->dtype)
		return bytes;
	return bytes / (gmm_dtype_bits(request->source->dtype) / 8) *
	       (gmm_dtype_bits(request->dtype) / 8);
}

static inline bool same_slice(const struct byte_slice *a, const struct byte_slice *b)
{
	return a->period == b->period && a->start == b->start && a->size == b->size;
}

#endif /* LOAD_REQUEST_H */
