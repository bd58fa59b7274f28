/* SPDX-License-Identifier: MIT */
/* Public structs that start with their size, so the caller's may be older or newer than ours. */
#ifndef CORE_OPTS_H
#define CORE_OPTS_H

#include "core/error.h"

int opts_import(void *ours, size_t size, const void *theirs);
int opts_export(void *theirs, const void *ours, size_t size);

/* Copies the caller's options, which may be NULL, into *@ours, which must be zeroed. */
#define opts_read(ours, theirs) ((theirs) ? opts_import(ours, sizeof(*(ours)), theirs) : 0)
/* Copies as much of *@ours as fits into the caller's info struct. */
#define info_write(theirs, ours) opts_export(theirs, ours, sizeof(*(ours)))

static inline int check_flags(unsigned int flags, unsigned int known)
{
	flags &= ~known;
	return flags ? fail(-EINVAL, "unknown flags or reserved bits %#x", flags) : 0;
}

#endif /* CORE_OPTS_H */
