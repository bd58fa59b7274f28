// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"

/* Much larger than any public struct, and much smaller than most uninitialised values. */
#define STRUCT_MAX 4096

static int read_size(const void *theirs, size_t *size)
{
	if (!theirs)
		return fail(-EINVAL, "the struct to fill in is NULL");
	*size = *(const size_t *)theirs;
	if (*size < sizeof(size_t) || *size > STRUCT_MAX || *size % sizeof(size_t))
		return fail(-EINVAL, "a struct's size field is %zu; set it to the struct's sizeof",
			    *size);
	return 0;
}

int opts_import(void *ours, size_t size, const void *theirs)
{
	size_t their_size;
	int ret = read_size(theirs, &their_size);

	if (ret)
		return ret;
	for (size_t i = size; i < their_size; i++)
		if (((const char *)theirs)[i])
			return fail(-E2BIG, "the option at byte %zu needs a newer libgmm", i);
	memcpy(ours, theirs, min_u64(size, their_size));
	return 0;
}

int opts_export(void *theirs, const void *ours, size_t size)
{
	size_t their_size;
	int ret = read_size(theirs, &their_size);

	if (ret)
		return ret;
	memset(theirs, 0, their_size);
	memcpy(theirs, ours, min_u64(size, their_size));
	*(size_t *)theirs = their_size;
	return 0;
}
