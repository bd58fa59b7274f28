// SPDX-License-Identifier: MIT
/* Reads a checkpoint only to check its checksums, and that its values fit a dtype. */
#include "load/request.h"
#include "tensor/ops.h"

/* Returns the dtype that the values have to fit. */
static uint32_t dtype_to_check(const struct load_request *request, const struct gmm_load_opts *opts)
{
	bool forced = opts->dtype && (opts->flags & GMM_LOAD_CONVERT) &&
		      !tensor_check_cast_dtypes(opts->dtype, request->source->dtype);

	return forced ? opts->dtype : request->dtype;
}

int gmm_checkpoint_verify(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			  const struct gmm_load_opts *theirs)
{
	struct gmm_load_opts opts = {};
	struct read_target *targets;
	size_t count = 0;
	bool wrote;
	int ret = load_begin(gmm, checkpoint, theirs, &opts);

	if (ret)
		return ret;
	targets = new_array(load_request_count(checkpoint, &opts), sizeof(*targets));
	if (!targets)
		return no_memory();
	for (size_t i = 0; i < load_request_count(checkpoint, &opts) && !ret; i++) {
		struct load_request request;

		ret = load_request_init(checkpoint, &opts, i, NULL, &request);
		if (ret)
			error_prefix("%s", checkpoint->path);
		else if (opts.parts || !request.entry->view)
			targets[count++] =
				(struct read_target){ request.source, request.slice,
						      .dtype = dtype_to_check(&request, &opts) };
		else if (request.entry->view->copy)
			targets[count++] =
				(struct read_target){ request.entry->view->copy, request.slice,
						      .dtype = request.source->dtype };
	}
	if (!ret)
		ret = load_read_targets(gmm, targets, count, &opts, &wrote);
	free(targets);
	return ret;
}
