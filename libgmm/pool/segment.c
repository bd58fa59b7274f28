// SPDX-License-Identifier: MIT
#include "pool/segment.h"

int segment_create(const struct segment_source *source, void *addr, size_t size,
		   struct segment **out)
{
	struct segment *segment = calloc(1, sizeof(*segment));
	int ret;

	if (!segment)
		return no_memory();
	segment->memory = MEMORY_DEVICE;
	segment->guard = addr ? 0 : source->guard;
	ret = addr ? 0 : source->ops->create(source, segment, size, &addr);
	if (ret) {
		free(segment);
		return ret;
	}

	segment->span = (struct span){ (uintptr_t)addr, (uintptr_t)addr + size };
	segment->bytes = segments_are_sparse(source) ? 0 : size;
	list_init(&segment->blocks);
	*out = segment;
	return 0;
}

void segment_destroy(const struct segment_source *source, struct segment *segment)
{
	source->ops->destroy(source, segment);
	free(segment);
}
