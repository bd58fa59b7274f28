// SPDX-License-Identifier: MIT
/* Adds operations and scratch to a capture. */
#include <inttypes.h>
#include <string.h>

#include "storage/id.h"
#include "pool/pool.h"
#include "stream/stream.h"

const struct scratch *capture_scratch(const struct capture *capture, gmm_id id)
{
	if (!id_is_scratch(id) || !capture->scratch.count)
		return NULL;
	return bsearch(&id, capture->scratch.at, capture->scratch.count, sizeof(struct scratch),
		       by_first_u64);
}

static int check_open(const struct capture *capture)
{
	return capture->ended ? fail(-EBUSY, "another thread has ended the capture") : 0;
}

int capture_add_scratch(struct gmm_stream *stream, enum gmm_place place, uint64_t bytes,
			gmm_id *out)
{
	struct capture *capture;
	int ret;

	if (bytes > POOL_MAX_SIZE)
		return fail(-ENOMEM, "no address space is that large");

	pthread_mutex_lock(&stream->lock);
	capture = stream->capture;
	if (capture) {
		pthread_mutex_lock(&capture->lock);
		*out = id_for_scratch(place);
		ret = check_open(capture) ?:
			      vec_push(&capture->scratch, (struct scratch){ *out, bytes });
		pthread_mutex_unlock(&capture->lock);
	} else {
		ret = fail(-EINVAL,
			   "scratch belongs to a capture, and the stream is not capturing");
	}
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

/*
 * Resolves the operation, so that it fails where the eager one would. If it uses scratch, the
 * checks that need addresses are left to the end of the capture.
 */
static int check_resolves(struct gmm *gmm, const struct op *op)
{
	bool has_scratch = false;
	struct resolved_operand resolved;
	struct job *job;
	int ret = job_create(gmm, NULL, &job);

	if (ret)
		return ret;
	for (size_t i = 0; i < op->nr_operands; i++)
		has_scratch |= id_is_scratch(op->operands[i].tensor.id);
	if (!has_scratch)
		ret = job_add(job, op, NULL);
	for (size_t i = 0; has_scratch && i < op->nr_operands && !ret; i++) {
		const struct gmm_tensor *tensor = &op->operands[i].tensor;

		if (!id_is_scratch(tensor->id))
			ret = job_hold(job, tensor->id, tensor->offset, op->operands[i].extent,
				       &resolved);
	}
	job_put(job);
	return ret;
}

/*
 * Looks for a pointer that no param declares; the declared ones are zero here. An interior address
 * is accepted, since a number next to padding can look like one.
 */
static int check_args(struct gmm *gmm, const struct op *op)
{
	for (size_t at = 0; op->kernel && at + sizeof(void *) <= op->args_size;
	     at += sizeof(void *)) {
		uint64_t offset;
		void *word;
		gmm_id id;

		memcpy(&word, (char *)op->args + at, sizeof(word));
		if (word && !gmm_lookup(gmm, word, &id, &offset) && !offset)
			return fail(
				-EINVAL,
				"offset %zu of its arguments has the address of %s, which a graph "
				"could not follow; declare it as a param",
				at, name_of(gmm, id));
	}
	return 0;
}

static int check_scratch(const struct capture *capture, const struct operand *operand)
{
	const struct gmm_tensor *tensor = &operand->tensor;
	const struct scratch *scratch = capture_scratch(capture, tensor->id);

	if (!scratch)
		return id_is_scratch(tensor->id) ? fail_stale(capture->origin->gmm, tensor->id) : 0;
	if (tensor->offset > scratch->bytes || operand->extent > scratch->bytes - tensor->offset)
		return fail(-EINVAL,
			    "%" PRIu64 " bytes at offset %" PRIu64 " overrun scratch of %" PRIu64,
			    operand->extent, tensor->offset, scratch->bytes);
	return 0;
}

/* The operation depends on the stream's frontier, and replaces it. Caller holds capture.lock. */
static int append(struct gmm_stream *stream, struct op *op)
{
	struct capture *capture = stream->capture;
	int ret = check_open(capture);
	size_t *index;

	for (size_t i = 0; i < op->nr_operands && !ret; i++)
		ret = check_scratch(capture, &op->operands[i]);
	if (!ret)
		ret = vec_reserve(&capture->ops, capture->ops.count + 1);
	if (ret)
		return ret;
	index = malloc(sizeof(*index));
	if (!index)
		return no_memory();

	op->after = stream->frontier.at;
	op->nr_after = stream->frontier.count;
	op->chain = stream->chain;
	*index = capture->ops.count++;
	capture->ops.at[*index] = op;
	stream->frontier = (struct frontier){ index, 1 };
	return 0;
}

int capture_record(struct gmm_stream *stream, struct op *op)
{
	int ret = op->must_run ? fail(-EBUSY, "another thread has begun a capture of the stream") :
		  check_args(stream->gmm, op) ?:
						check_resolves(stream->gmm, op);

	if (ret)
		return ret;
	return with_lock(&stream->capture->lock, append(stream, op));
}
