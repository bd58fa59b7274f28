// SPDX-License-Identifier: MIT
/* gmm load: loads a checkpoint and reports the rate. */
#include "cli.h"

static const char *const outcomes[] = {
	[GMM_SHARED_HIT] = "hit",
	[GMM_SHARED_ADDED] = "added",
	[GMM_SHARED_BYPASSED] = "bypassed",
};

/* Ties and views cost a load nothing, so they do not count towards its rate. */
static int count_bytes(const char *path, uint32_t dtype, uint64_t *bytes)
{
	struct gmm_checkpoint *checkpoint;
	int ret = gmm_checkpoint_open(path, &checkpoint);

	if (ret)
		return ret;
	*bytes = 0;
	for_each_entry(checkpoint, i, entry)
		if (counts_as_data(checkpoint, &entry))
			*bytes += bytes_after_cast(&entry, dtype_after_cast(checkpoint, i, dtype));
	gmm_checkpoint_close(checkpoint);
	return 0;
}

static int report(const struct args *args, const struct gmm_info *info, const struct gmm_list *list,
		  double seconds)
{
	struct gmm_shared_info shared = { .size = sizeof(shared) };
	const char *outcome;
	uint64_t bytes;

	if (count_bytes(args->operands[0], args->dtype, &bytes) ||
	    (args->cache && gmm_shared_query(list, &shared)))
		return report_failure();
	outcome = args->cache ? outcomes[shared.outcome] : NULL;
	if (shared.reason)
		complain("loaded without the shared cache: %s", shared.reason);

	if (args->json)
		return print_json(json_pack("{s:s, s:i, s:I, s:I, s:f, s:f, s:s*, s:s*}", "device",
					    info->device, "threads", (int)info->threads, "tensors",
					    (json_int_t)list->count, "bytes", (json_int_t)bytes,
					    "seconds", seconds, "bytes_per_second", bytes / seconds,
					    "cache", outcome, "reason", shared.reason));
	printf("%zu tensor%s, %s, to %s (%s) in %.3f s: %.2f GB/s", list->count,
	       plural(list->count), size_of(bytes), info->device, info->model, seconds,
	       bytes / seconds / 1e9);
	if (outcome)
		printf(" (cache: %s)", outcome);
	putchar('\n');
	return EXIT_SUCCESS;
}

static int load(const struct args *args, struct gmm *gmm)
{
	struct gmm_load_opts opts = { .size = sizeof(opts),
				      .place = GMM_DEVICE,
				      .flags = args->load_flags,
				      .dtype = args->dtype,
				      .progress = progress_show };
	struct gmm_info info = { .size = sizeof(info) };
	const char *path = args->operands[0];
	struct gmm_list *list;
	double start;
	int status;

	if (gmm_query(gmm, &info))
		return report_failure();
	/* The host backend can use a cache entry in place. */
	if (args->cache && !strcmp(info.device, "host"))
		opts.place = GMM_HOST;

	progress_begin("loading");
	start = now();
	if (args->cache ? gmm_shared_load(gmm, path, &opts, SHARED_OPTS(args), &list) :
			  gmm_load(gmm, path, &opts, &list))
		return report_failure();
	progress_end();

	status = report(args, &info, list, now() - start);
	gmm_list_release(list);
	return status;
}

int cmd_load(const struct args *args)
{
	struct gmm *gmm;
	int status;

	if (!args->cache && (args->folder || args->budget))
		return usage_error("--folder and --budget apply to the shared cache; add --cache");
	if ((args->load_flags & GMM_LOAD_BUFFERED) && (args->load_flags & GMM_LOAD_DIRECT))
		return usage_error("--buffered and --direct exclude each other");
	if (gmm_open(GMM_OPTS(gmm_opts, .device = args->device), &gmm))
		return report_failure();
	if (args->cache)
		catch_signals();
	status = load(args, gmm);
	gmm_close(gmm);
	return status;
}
