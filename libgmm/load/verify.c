// SPDX-License-Identifier: MIT
/* Reads a checkpoint only to check its checksums, and that its values fit a dtype. */
#include "load/request.h"
#include "load/verify_crcs.h"
#include "tensor/ops.h"

/* The pipeline reads first, and the pass over the CRCs follows it. */
struct verification {
	const struct gmm_checkpoint *checkpoint;
	struct gmm_load_opts opts;
	struct read_target *targets;
	size_t count;
	uint64_t pipeline_bytes, crc_bytes;
};

/* Returns the dtype that the values have to fit. */
static uint32_t dtype_to_check(const struct load_request *request, const struct gmm_load_opts *opts)
{
	bool forced = opts->dtype && (opts->flags & GMM_LOAD_CONVERT) &&
		      !tensor_check_cast_dtypes(opts->dtype, request->source->dtype);

	return forced ? opts->dtype : request->dtype;
}

static int add_target(struct verification *v, size_t index, const char *name)
{
	struct load_request request;
	uint32_t dtype;
	int ret = load_request_init(v->checkpoint, &v->opts, index, name, &request);

	if (ret)
		return fail_in(ret, "%s", v->checkpoint->path);
	dtype = dtype_to_check(&request, &v->opts);
	if (v->crc_bytes && request.source->has_crc && dtype == request.source->dtype)
		return 0;
	if (v->opts.parts || !request.entry->view)
		v->targets[v->count++] =
			(struct read_target){ request.source, request.slice, .dtype = dtype };
	else if (request.entry->view->copy)
		v->targets[v->count++] =
			(struct read_target){ request.entry->view->copy, request.slice,
					      .dtype = request.source->dtype };
	return 0;
}

static int pipeline_progress(void *arg, uint64_t done, uint64_t total)
{
	struct verification *v = arg;

	v->pipeline_bytes = total;
	return v->opts.progress(v->opts.progress_arg, done, total + v->crc_bytes);
}

static int read_targets(struct gmm *gmm, struct verification *v)
{
	struct gmm_load_opts opts = v->opts;
	bool wrote;
	int ret;

	opts.progress = opts.progress ? pipeline_progress : NULL;
	opts.progress_arg = v;
	ret = load_read_targets(gmm, v->targets, v->count, &opts, &wrote);
	if (!ret && v->crc_bytes)
		ret = load_verify_crcs(gmm->workers, v->checkpoint, &v->opts, v->pipeline_bytes);
	return ret;
}

int gmm_checkpoint_verify(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			  const struct gmm_load_opts *theirs)
{
	struct verification v = { checkpoint };
	int ret = load_begin(gmm, checkpoint, theirs, &v.opts);
	size_t count;

	if (ret)
		return ret;
	if (!v.opts.parts && !(v.opts.flags & GMM_LOAD_NO_VERIFY))
		v.crc_bytes = load_crc_bytes(checkpoint);
	/* Each unlisted base has a view, which takes no target. */
	count = load_request_count(checkpoint, &v.opts);
	v.targets = new_array(count, sizeof(*v.targets));
	if (!v.targets)
		return no_memory();
	for (size_t i = 0; i < count && !ret; i++)
		ret = add_target(&v, i, NULL);
	for (size_t i = 0; !v.opts.parts && i < checkpoint->bases.count && !ret; i++)
		ret = add_target(&v, 0, checkpoint->bases.at[i]->name);
	if (!ret)
		ret = read_targets(gmm, &v);
	free(v.targets);
	return ret;
}
