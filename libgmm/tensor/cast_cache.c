// SPDX-License-Identifier: MIT
/* gmm_cast_cached() and gmm_autocast(): return cached results, and queue a cast of the misses. */
#include "stream/use.h"
#include "tensor/owned_list.h"
#include "tensor/ops.h"
#include "tensor/cast_cache.h"
#include "tensor/tensor.h"

/* The list that the caller receives. It has a reference to each of its results. */
struct cast_list {
	struct owned_list owned;
	struct cast_cache *table;
	size_t count;
	struct cast_result **results; /* NULL for a tensor that is not cast */
	struct gmm_tensor tensors[];
};

/* The state of one call. */
struct cast_request {
	struct gmm_stream *stream;
	uint32_t dtype, flags;
	bool eligible_only, capturing, verify;
	enum gmm_place place; /* with @eligible_only, tensors elsewhere are not cast */
	struct cast_list *list;
	VEC(struct cast_result *) misses;
	VEC(struct gmm_tensor) captured; /* in a capture: pairs of destination and source */
};

static void cast_list_destroy(struct owned_list *owned)
{
	struct cast_list *list = container_of(owned, struct cast_list, owned);

	cast_cache_put(list->table, list->results, list->count);
	free(list);
}

static const struct owned_list_ops cast_list_ops = { .destroy = cast_list_destroy };

static int cast_list_create(struct gmm *gmm, const struct gmm_list *src, struct cast_list **out)
{
	const size_t each = sizeof(struct gmm_tensor) + sizeof(struct cast_result *);
	struct cast_cache *table;
	struct cast_list *list;
	int ret = cast_cache_get(gmm, &table);

	if (ret)
		return ret;
	list = src->count < SIZE_MAX / 2 / each ? malloc(sizeof(*list) + src->count * each) : NULL;
	if (!list)
		return no_memory();
	*list = (struct cast_list){
		{ { src->count, list->tensors, src->names }, gmm, &cast_list_ops },
		table,
		.count = src->count,
		.results = (struct cast_result **)(list->tensors + src->count)
	};
	for (size_t i = 0; i < src->count; i++) {
		list->tensors[i] = src->tensors[i];
		list->results[i] = NULL;
	}
	*out = list;
	return 0;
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

static int verify(struct cast_request *req, const struct gmm_tensor *tensor, uint64_t version,
		  uint64_t expected)
{
	struct gmm *gmm = req->stream->gmm;
	uint64_t digest;
	int ret = tensor_digest(req->stream, tensor, &digest);

	/* Another thread may be writing, and may have declared that write meanwhile. */
	if (ret || digest == expected || !has_version(gmm, tensor->id, version))
		return ret;
	return fail(-EUCLEAN, "%s has changed since it was cached, but gmm_touch() was not called",
		    name_of(gmm, tensor->id));
}

/* Returns 1 if @result can be used, 0 if it is outdated, or a negative errno. */
static int reuse(struct cast_request *req, struct cast_result *result)
{
	int ret;

	if (!has_version(req->stream->gmm, result->tensor.id, result->version))
		return 0;
	ret = stream_order_after_fence(req->stream, result->cast);
	if (!ret)
		ret = gmm_stream_use(req->stream, result->tensor.id);
	if (!ret && req->verify)
		ret = verify(req, &result->key.source, result->key.version, result->digests[0]);
	if (!ret && req->verify)
		ret = verify(req, &result->tensor, result->version, result->digests[1]);
	if (ret)
		return ret;
	cast_cache_count_hit(result);
	return 1;
}

/* Finds or creates a result. The caller must drop the reference in *@out, even on failure. */
static int get_result(struct cast_request *req, struct storage *s, const struct gmm_tensor *source,
		      uint64_t extent, struct cast_result **out)
{
	/* Read the version first: every write that it counts is then queued or finished. */
	const struct cast_key key = { *source, storage_version(s), req->dtype, req->flags,
				      s->place };
	int ret;

	*out = cast_cache_lookup(req->list->table, &key);
	if (*out) {
		ret = reuse(req, *out);
		if (ret > 0)
			return 0;
		cast_cache_remove(*out);
		if (ret)
			return ret;
		cast_cache_put(req->list->table, out, 1);
		*out = NULL;
	}

	ret = stream_order_after_writes(req->stream, s, source->offset, extent);
	if (!ret)
		ret = cast_cache_new_result(req->list->table, &key, req->stream, out);
	if (!ret && req->verify)
		ret = tensor_digest(req->stream, source, &(*out)->digests[0]);
	return ret ? ret : vec_push(&req->misses, *out);
}

static bool needs_cast(const struct cast_request *req, const struct gmm_tensor *tensor,
		       enum gmm_place place)
{
	return tensor->dtype != req->dtype &&
	       (!req->eligible_only || (place == req->place && dtype_is_eligible(tensor->dtype)));
}

/* Replaces *@tensor with its result, if it needs a cast. */
static int resolve_cached(struct cast_request *req, struct gmm_tensor *tensor,
			  struct cast_result **result)
{
	struct storage *s;
	uint64_t extent;
	int ret = tensor_extent(tensor, &extent) ?: storage_get(req->stream->gmm, tensor->id, &s);

	if (ret)
		return ret;
	ret = storage_check_range(s, tensor->offset, extent);
	if (!ret && needs_cast(req, tensor, s->place)) {
		ret = tensor_check_cast_dtypes(req->dtype, tensor->dtype);
		if (!ret)
			ret = get_result(req, s, tensor, extent, result);
		if (!ret)
			*tensor = (*result)->tensor;
	}
	storage_put(s);
	return ret;
}

/* Replaces *@tensor with the graph's scratch, if it needs a cast. A capture bypasses the cache. */
static int resolve_captured(struct cast_request *req, struct gmm_tensor *tensor)
{
	const struct gmm_tensor source = *tensor;
	enum gmm_place place;
	uint64_t extent;
	int ret = tensor_extent(tensor, &extent) ?: id_place(req->stream->gmm, tensor->id, &place);

	if (ret || !needs_cast(req, tensor, place))
		return ret;
	ret = gmm_capture_scratch(req->stream, place, req->dtype, source.ndim, source.shape,
				  tensor);
	if (!ret)
		ret = vec_push(&req->captured, *tensor);
	return ret ? ret : vec_push(&req->captured, source);
}

static int queue_pairs(struct cast_request *req, const struct gmm_tensor *pairs, size_t count,
		       int err)
{
	const struct op_request request = { OP_CAST, pairs, count, &req->flags,
					    .must_run = !req->capturing };

	return tensor_op_queue(req->stream, &request, err);
}

/*
 * Whether @result needs an operation of its own. An operation is skipped entirely if gmm.ko finds
 * any of its memory unmapped, and that must not corrupt the result of a source that is still valid.
 */
static bool needs_own_op(const struct cast_request *req, const struct cast_result *result)
{
	return result->key.place == GMM_HOST && req->stream->gmm->tracker.slots;
}

static int cast_misses(struct cast_request *req)
{
	struct gmm_tensor *pairs = new_array(req->misses.count, 2 * sizeof(*pairs));
	size_t count = 0;
	int ret = pairs ? 0 : no_memory();

	for (size_t i = 0; i < req->misses.count && !ret; i++) {
		pairs[count] = req->misses.at[i]->tensor;
		pairs[count + 1] = req->misses.at[i]->key.source;
		if (needs_own_op(req, req->misses.at[i]))
			ret = queue_pairs(req, &pairs[count], 2, 0);
		else
			count += 2;
	}
	if (!ret && count)
		ret = queue_pairs(req, pairs, count, 0);
	free(pairs);
	return ret;
}

static int publish_misses(struct cast_request *req)
{
	struct gmm_event cast;
	int ret = gmm_event_record(req->stream, &cast);

	if (!ret && point_is_captured(cast.point))
		return fail(-EBUSY, "another thread has begun a capture of the stream");
	for (size_t i = 0; i < req->misses.count && !ret; i++) {
		struct cast_result *result = req->misses.at[i];

		result->cast = (struct fence){ &req->stream->heap, cast.point };
		ret = version_of(req->stream->gmm, result->tensor.id, &result->version);
		if (!ret && req->verify)
			ret = tensor_digest(req->stream, &result->tensor, &result->digests[1]);
		if (!ret)
			cast_cache_insert(result);
	}
	return ret;
}

static int prepare(struct cast_request *req, const struct gmm_list *src,
		   const struct gmm_cast_opts *opts)
{
	int ret = tensor_read_cast_opts(opts, &req->flags) ?: tensor_list_check(src, false);

	if (!ret)
		ret = dtype_check(req->dtype) ?: check_place(req->place);
	if (!ret)
		ret = stream_state(req->stream, &req->capturing);
	/* The flag affects no other dtype, and would only give equal results different keys. */
	if (req->dtype != GMM_F8_E4M3)
		req->flags &= ~GMM_CAST_SATURATE;
	req->verify = req->stream->gmm->debug & DEBUG_VERIFY;
	return ret ? ret : cast_list_create(req->stream->gmm, src, &req->list);
}

static int cast_cached(struct cast_request *req, const struct gmm_list *src,
		       const struct gmm_cast_opts *opts, struct gmm_list **out)
{
	int ret = stream_check(req->stream);

	if (ret)
		return ret;
	if (!out)
		return queue_pairs(req, NULL, 0,
				   fail(-EINVAL, "the pointer for the resulting list is NULL"));
	ret = prepare(req, src, opts);
	for (size_t i = 0; !ret && i < src->count; i++) {
		struct gmm_tensor *tensor = &req->list->tensors[i];

		if (tensor->id)
			ret = req->capturing ? resolve_captured(req, tensor) :
					       resolve_cached(req, tensor, &req->list->results[i]);
		if (ret)
			tensor_list_prefix_error(src, i);
	}
	/* Report a failure to the stream too, so that a capture fails. */
	if (ret)
		queue_pairs(req, NULL, 0, ret);
	else if (req->captured.count)
		ret = queue_pairs(req, req->captured.at, req->captured.count, 0);
	else if (req->misses.count)
		ret = cast_misses(req) ?: publish_misses(req);
	free(req->misses.at);
	free(req->captured.at);

	if (!ret)
		*out = owned_list_publish(&req->list->owned);
	else if (req->list)
		cast_list_destroy(&req->list->owned);
	return ret;
}

int gmm_cast_cached(struct gmm_stream *stream, const struct gmm_list *src, uint32_t dtype,
		    const struct gmm_cast_opts *opts, struct gmm_list **out)
{
	return cast_cached(&(struct cast_request){ stream, dtype }, src, opts, out);
}

int gmm_autocast(struct gmm_stream *stream, const struct gmm_list *src, uint32_t place,
		 uint32_t dtype, const struct gmm_cast_opts *opts, struct gmm_list **out)
{
	return cast_cached(
		&(struct cast_request){ stream, dtype, .eligible_only = true, .place = place }, src,
		opts, out);
}
