// SPDX-License-Identifier: MIT
/* Lends results from the cast cache, and queues one operation for all that it lacks. */
#include "storage/use.h"
#include "tensor/digest.h"
#include "tensor/ops.h"
#include "tensor/results.h"
#include "tensor/tensor.h"

/* The caller may change @list, so what has to be given back is kept beside it. */
struct loan {
	struct gmm_list list;
	struct gmm *gmm;
	struct results *table;
	struct dependant dependant; /* the caller's reference */
	struct lease lease; /* a recorded cast's */
	atomic_uint refs;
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
};

static void loan_put(struct loan *loan)
{
	if (--loan->refs)
		return;
	results_return(loan->table, loan->results, loan->count);
	free(loan);
}

static void drop_lease(struct lease *lease)
{
	loan_put(container_of(lease, struct loan, lease));
}

static void drop_caller(struct dependant *dependant)
{
	struct loan *loan = container_of(dependant, struct loan, dependant);

	context_remove(loan->gmm, dependant);
	loan_put(loan);
}

void gmm_cast_release(struct gmm_list *list)
{
	struct loan *loan = list ? container_of(list, struct loan, list) : NULL;

	if (loan && !context_inherited(loan->gmm))
		drop_caller(&loan->dependant);
}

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
	*loan = (struct loan){ { src->count, loan->tensors, src->names },
			       gmm,
			       table,
			       { .destroy = drop_caller },
			       { drop_lease },
			       .refs = 1,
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

	*out = e->capturing ? NULL : result_find(e->loan->table, &recipe);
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

	ret = e->capturing ? 0 : await_writes(e->stream, s, source->offset, extent);
	if (!ret)
		ret = result_create(e->loan->table, &recipe, e->stream, out);
	if (!ret && !e->capturing && verifying(e))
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

static int queue_pairs(struct errand *e, const struct gmm_tensor *pairs, size_t count, int err)
{
	struct op_request request = { COMMAND_CAST, pairs, count, &e->flags,
				      .must_run = !e->capturing };
	int ret;

	if (err || !e->capturing)
		return op_queue(e->stream, &request, err);
	request.lease = &e->loan->lease;
	e->loan->refs++;
	ret = op_queue(e->stream, &request, 0);
	if (ret)
		e->loan->refs--;
	return ret;
}

/*
 * An operation is skipped whole if the module finds any of its memory unmapped.
 * That must not spoil the result of a source that lives on.
 */
static bool goes_alone(const struct errand *e, const struct result *result)
{
	return !e->capturing && result->recipe.place == GMM_HOST && e->stream->gmm->tracker.slots;
}

/* Queues the casts; or, after a failure (@err), tells a capture of it. */
static int cast_missing(struct errand *e, int err)
{
	struct gmm_tensor *pairs = err ? NULL : new_array(e->missing.count, 2 * sizeof(*pairs));
	size_t count = 0;
	int ret = 0;

	if (!pairs)
		return queue_pairs(e, NULL, 0, err ? err : no_memory());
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
	ret = out ? prepare(e, src, opts) : fail(-EINVAL, "there is nowhere to put the list");
	for (size_t i = 0; !ret && i < src->count; i++) {
		ret = src->tensors[i].id ? serve(e, &e->loan->tensors[i], &e->loan->results[i]) : 0;
		if (ret)
			list_blame(src, i);
	}
	if (ret || e->missing.count)
		ret = cast_missing(e, ret);
	if (!ret && e->missing.count && !e->capturing)
		ret = publish_missing(e);
	free(e->missing.at);

	if (!ret) {
		context_add(e->stream->gmm, &e->loan->dependant);
		*out = &e->loan->list;
	} else if (e->loan) {
		loan_put(e->loan);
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
