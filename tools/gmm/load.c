// SPDX-License-Identifier: MIT
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "cli.h"

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static int report(const struct args *args, const struct gmm_info *info, const struct gmm_list *list,
		  double seconds)
{
	char size[SIZE_TEXT_MAX];
	uint64_t bytes = 0;

	for (size_t i = 0; i < list->count; i++)
		bytes += gmm_tensor_count(&list->tensors[i]) *
			 gmm_dtype_bits(list->tensors[i].dtype) / 8;

	if (args->json)
		return print_json(json_pack("{s:s, s:i, s:I, s:I, s:f, s:f}", "device",
					    info->device, "threads", (int)info->threads, "tensors",
					    (json_int_t)list->count, "bytes", (json_int_t)bytes,
					    "seconds", seconds, "bytes_per_second",
					    bytes / seconds));
	printf("%zu tensor%s, %s, to %s (%s) in %.3f s: %.2f GB/s\n", list->count,
	       list->count == 1 ? "" : "s", size_text(bytes, size), info->device, info->model,
	       seconds, bytes / seconds / 1e9);
	return EXIT_SUCCESS;
}

int cmd_load(const struct args *args)
{
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm_list *list = NULL;
	struct gmm *gmm;
	double start;
	int status;

	status = gmm_open(GMM_OPTS(gmm_opts, .device = args->device), &gmm);
	if (status) {
		report_failure();
		return status == -EINVAL ? EXIT_USAGE : EXIT_FAILURE;
	}

	start = now();
	if (gmm_describe(gmm, &info) ||
	    gmm_load(gmm, args->operands[0], GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &list))
		status = report_failure();
	else
		status = report(args, &info, list, now() - start);
	gmm_unload(gmm, list);
	gmm_close(gmm);
	return status;
}
