// SPDX-License-Identifier: MIT
/* Lends results from the cast cache, and queues one operation for all that it lacks. */
#include "stream/use.h"
#include "tensor/digest.h"
#include "tensor/list.h"
#include "tensor/ops.h"
#include "tensor/cast_cache_table.h"
#include "tensor/tensor.h"

struct loan {
	struct lent lent;
	struct results *table;
	size_t count;
	struct result **results; /* NULL for a tensor that passes as it is */
	struct gmm_tensor tensors[];
};

struct errand {
	struct gmm_stream *stream;
	uint32_t dtype, flags;
	bool eligible_only, capturing;
	enum gmm_place place; /* of the eligible */
	struct loan *loan;
	VEC(struct result *) missing;
	VEC(struct gmm_tensor) recorded; /* pairs, in a capture */
};

static void loan_end(struct loan *loan)
{
	results_return(loan->table, loan->results, loan->count);
	free(loan);
}

static void loan_destroy(struct lent *lent)
{
	loan_end(container_of(lent, struct loan, lent));
}

static const struct lent_ops loan_ops = { .destroy = loan_destroy };

static int loan_create(struct gmm *gmm, const struct gmm_list *src, struct loan **out)
{
	const size_t each = sizeof(struct gmm_tensor) + sizeof(struct result *);
	struct results *table;
	struct loan *loan;
	int ret = results_of(gmm, &table);

	if (ret)
		return ret;
	loan = src->count < SIZE_MAX / 2 / each ? malloc(sizeof(*loan) + src->count * each) : NULL;
	if (!loan)
		return no_memory();
	*loan = (struct loan){ { { src->count, loan->tensors, src->names }, gmm, &loan_ops },
			       table,
			       .count = src->count,
			       .results = (struct result **)(loan->tensors + src->count) };
	for (size_t i = 0; i < src->count; i++) {
		loan->tensors[i] = src->tensors[i];
		loan->results[i] = NULL;
	}
	*out = loan;
	return 0;
}

static bool verifying(const struct errand *e)
{
	return e->stream->gmm->debug & DEBUG_VERIFY;
}

static int version_of(struct gmm *gmm, gmm_id id, uint64_t *version)
{
	struct storage *s;
	int ret = storage_get(gmm, id, &s);

	if (ret)
		return ret;
	*version = storage_version(s);
	storage_put(s);
	return 0;
}

static bool has_version(struct gmm *gmm, gmm_id id, uint64_t expected)
{
	uint64_t version;

	return !version_of(gmm, id, &version) && version == expected;
}

static int verify(struct errand *e, const struct gmm_tensor *tensor, uint64_t version,
		  uint64_t expected)
{
	struct gmm *gmm = e->stream->gmm;
	uint64_t digest;
	int ret = tensor_digest(e->stream, tensor, &digest);

	/* Another thread's write may be under way, and have been declared meanwhile. */
	if (ret || digest == expected || !has_version(gmm, tensor->id, version))
		return ret;
	return fail(-EUCLEAN, "%s has changed since it was cached, and nobody called gmm_touch()",
		    name_of(gmm, tensor->id));
}

/* Returns 1 if @result serves, 0 if it is outdated, or a negative errno. */
static int reuse(struct errand *e, struct result *result)
{
	int ret;

	if (!has_version(e->stream->gmm, result->tensor.id, result->version))
		return 0;
	ret = await_fence(e->stream, result->cast);
	if (!ret)
		ret = gmm_stream_use(e->stream, result->tensor.id);
	if (!ret && verifying(e))
		ret = verify(e, &result->recipe.source, result->recipe.version, result->digests[0]);
	if (!ret && verifying(e))
		ret = verify(e, &result->tensor, result->version, result->digests[1]);
	if (ret)
		return ret;
	result_count_hit(result);
	return 1;
}

/* Sets *@out, which the loan gives back, on failure too. */
static int obtain(struct errand *e, struct storage *s, const struct gmm_tensor *source,
		  uint64_t extent, struct result **out)
{
	/* The version comes first: each write that it counts is in flight by then, or done. */
	const struct recipe recipe = { *source, storage_version(s), e->dtype, e->flags, s->place };
	int ret;

	*out = result_find(e->loan->table, &recipe);
	if (*out) {
		ret = reuse(e, *out);
		if (ret > 0)
			return 0;
		result_withdraw(*out);
		if (ret)
			return ret;
		results_return(e->loan->table, out, 1);
		*out = NULL;
	}

	ret = await_writes(e->stream, s, source->offset, extent);
	if (!ret)
		ret = result_create(e->loan->table, &recipe, e->stream, out);
	if (!ret && verifying(e))
		ret = tensor_digest(e->stream, source, &(*out)->digests[0]);
	return ret ? ret : vec_push(&e->missing, *out);
}

static bool needs_cast(const struct errand *e, const struct gmm_tensor *tensor,
		       enum gmm_place place)
{
	return tensor->dtype != e->dtype &&
	       (!e->eligible_only || (place == e->place && dtype_is_eligible(tensor->dtype)));
}

static int serve(struct errand *e, struct gmm_tensor *tensor, struct result **result)
{
	struct storage *s;
	uint64_t extent;
	int ret = tensor_extent(tensor, &extent);

	if (!ret)
		ret = storage_get(e->stream->gmm, tensor->id, &s);
	if (ret)
		return ret;
	ret = storage_check_range(s, tensor->offset, extent);
	if (!ret && needs_cast(e, tensor, s->place)) {
		ret = cast_check_offered(e->dtype, tensor->dtype);
		if (!ret)
			ret = obtain(e, s, tensor, extent, result);
		if (!ret)
			*tensor = (*result)->tensor;
	}
	storage_put(s);
	return ret;
}

/* In a capture, a result is scratch. */
static int record(struct errand *e, struct gmm_tensor *tensor)
{
	const struct gmm_tensor source = *tensor;
	enum gmm_place place;
	uint64_t extent;
	int ret = tensor_extent(tensor, &extent);

	if (!ret)
		ret = id_place(e->stream->gmm, tensor->id, &place);
	if (ret || !needs_cast(e, tensor, place))
		return ret;
	ret = gmm_capture_scratch(e->stream, place, e->dtype, source.ndim, source.shape, tensor);
	if (!ret)
		ret = vec_push(&e->recorded, *tensor);
	return ret ? ret : vec_push(&e->recorded, source);
}

static int queue_pairs(struct errand *e, const struct gmm_tensor *pairs, size_t count, int err)
{
	const struct op_request request = { OP_CAST, pairs, count, &e->flags,
					    .must_run = !e->capturing };

	return op_queue(e->stream, &request, err);
}

/*
 * An operation is skipped whole if the module finds any of its memory unmapped.
 * That must not spoil the result of a source that lives on.
 */
static bool goes_alone(const struct errand *e, const struct result *result)
{
	return result->recipe.place == GMM_HOST && e->stream->gmm->tracker.slots;
}

static int cast_missing(struct errand *e)
{
	struct gmm_tensor *pairs = new_array(e->missing.count, 2 * sizeof(*pairs));
	size_t count = 0;
	int ret = pairs ? 0 : no_memory();

	for (size_t i = 0; i < e->missing.count && !ret; i++) {
		pairs[count] = e->missing.at[i]->tensor;
		pairs[count + 1] = e->missing.at[i]->recipe.source;
		if (goes_alone(e, e->missing.at[i]))
			ret = queue_pairs(e, &pairs[count], 2, 0);
		else
			count += 2;
	}
	if (!ret && count)
		ret = queue_pairs(e, pairs, count, 0);
	free(pairs);
	return ret;
}

static int publish_missing(struct errand *e)
{
	struct gmm_event cast;
	int ret = gmm_event_record(e->stream, &cast);

	if (!ret && point_is_captured(cast.point))
		return fail(-EBUSY, "another thread has begun a capture of the stream");
	for (size_t i = 0; i < e->missing.count && !ret; i++) {
		struct result *result = e->missing.at[i];

		result->cast = (struct fence){ &e->stream->heap, cast.point };
		ret = version_of(e->stream->gmm, result->tensor.id, &result->version);
		if (!ret && verifying(e))
			ret = tensor_digest(e->stream, &result->tensor, &result->digests[1]);
		if (!ret)
			result_publish(result);
	}
	return ret;
}

static int prepare(struct errand *e, const struct gmm_list *src, const struct gmm_cast_opts *opts)
{
	int ret = cast_read_opts(opts, &e->flags);

	if (!ret)
		ret = list_check(src, false);
	if (!ret)
		ret = dtype_check(e->dtype);
	if (!ret)
		ret = check_place(e->place);
	if (!ret)
		ret = stream_state(e->stream, &e->capturing);
	/* It would only tell equal results apart. */
	if (e->dtype != GMM_F8_E4M3)
		e->flags &= ~GMM_CAST_SATURATE;
	return ret ? ret : loan_create(e->stream->gmm, src, &e->loan);
}

static int lend(struct errand *e, const struct gmm_list *src, const struct gmm_cast_opts *opts,
		struct gmm_list **out)
{
	int ret = stream_check(e->stream);

	if (ret)
		return ret;
	if (!out)
		return queue_pairs(e, NULL, 0, fail(-EINVAL, "there is nowhere to put the list"));
	ret = prepare(e, src, opts);
	for (size_t i = 0; !ret && i < src->count; i++) {
		struct gmm_tensor *tensor = &e->loan->tensors[i];

		if (tensor->id)
			ret = e->capturing ? record(e, tensor) :
					     serve(e, tensor, &e->loan->results[i]);
		if (ret)
			list_blame(src, i);
	}
	/* A capture hears of a failure too. */
	if (ret)
		queue_pairs(e, NULL, 0, ret);
	else if (e->recorded.count)
		ret = queue_pairs(e, e->recorded.at, e->recorded.count, 0);
	else if (e->missing.count)
		ret = cast_missing(e) ?: publish_missing(e);
	free(e->missing.at);
	free(e->recorded.at);

	if (!ret) {
		*out = lent_hand_over(&e->loan->lent);
	} else if (e->loan) {
		loan_end(e->loan);
	}
	return ret;
}

int gmm_cast_cached(struct gmm_stream *stream, const struct gmm_list *src, uint32_t dtype,
		    const struct gmm_cast_opts *opts, struct gmm_list **out)
{
	return lend(&(struct errand){ stream, dtype }, src, opts, out);
}

int gmm_autocast(struct gmm_stream *stream, const struct gmm_list *src, uint32_t place,
		 uint32_t dtype, const struct gmm_cast_opts *opts, struct gmm_list **out)
{
	return lend(&(struct errand){ stream, dtype, .eligible_only = true, .place = place }, src,
		    opts, out);
}
