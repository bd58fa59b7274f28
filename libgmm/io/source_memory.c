// SPDX-License-Identifier: MIT
/* A source that reads a file which the caller holds in memory. */
#include <string.h>

#include "core/error.h"
#include "io/source.h"

struct memory_source {
	struct source base;
	const char *bytes;
};

static const char *memory_address(struct source *s, uint64_t offset)
{
	return container_of(s, struct memory_source, base)->bytes + offset;
}

static int memory_readv(struct source *s, struct iovec *iov, int count, uint64_t offset)
{
	for (; count--; offset += iov++->iov_len)
		if (iov->iov_len)
			memcpy(iov->iov_base, memory_address(s, offset), iov->iov_len);
	return 0;
}

static int memory_check_unchanged(struct source *s)
{
	return 0;
}

static void memory_close(struct source *s)
{
	free(container_of(s, struct memory_source, base));
}

static enum residency memory_probe(struct source *s, uint64_t offset, uint64_t size)
{
	return RESIDENCY_WARM;
}

static const struct source_ops memory_ops = {
	.readv = memory_readv,
	.check_unchanged = memory_check_unchanged,
	.close = memory_close,
	.probe = memory_probe,
	.address = memory_address,
};

int source_memory_open(const char *name, const void *bytes, size_t size, struct source **out)
{
	struct memory_source *s = malloc(sizeof(*s));

	if (!s)
		return no_memory();
	*s = (struct memory_source){ { &memory_ops, name, size, 4 * MIB, 1 }, bytes };
	*out = &s->base;
	return 0;
}
