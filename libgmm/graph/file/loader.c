// SPDX-License-Identifier: MIT
/* What the loads of both kinds of graph file share. */
#include <inttypes.h>

#include "core/limits.h"
#include "graph/file/loader.h"

/* Below this total, it is not worth finding out how much memory there is. */
#define SMALL_CHARGE (16 * MIB)

int loader_charge(struct graph_loader *l, enum gmm_place place, uint64_t bytes)
{
	const struct device *device = l->gmm->device;
	const enum gmm_place in = device->is_gpu ? place : GMM_HOST;

	if (__builtin_add_overflow(l->charged[in], bytes, &l->charged[in]))
		l->charged[in] = UINT64_MAX;
	if (l->charged[in] <= SMALL_CHARGE)
		return 0;
	if (!l->limit[in])
		l->limit[in] = in == GMM_HOST ? limits_memory() : device->capacity;
	if (l->charged[in] <= l->limit[in])
		return 0;
	return fail(-ENOMEM,
		    "it asks for at least %" PRIu64 " bytes of %s memory; the limit is the %" PRIu64
		    " that there are",
		    l->charged[in], place_name(in), l->limit[in]);
}

/* The context compares images byte by byte, so each is passed to it once. */
int loader_image(struct graph_loader *l, const struct parsed_kernel *kernel, struct image **out)
{
	struct image **image = &l->images[kernel->image->index];
	struct blob_data data = {};
	int ret = *image ? 0 : graph_file_read_entry(kernel->image, &data);

	if (!ret && !*image)
		ret = kernel_import_image(l->gmm, data.bytes, data.size, image);
	free(data.bytes);
	*out = *image;
	return ret;
}
