/* SPDX-License-Identifier: MIT */
/* Structs that start with their size, and so may be older or newer than the library. */
#ifndef CORE_OPTS_H
#define CORE_OPTS_H

#include <stddef.h>

int opts_import(void *ours, size_t size, const void *theirs);
int opts_export(void *theirs, const void *ours, size_t size);

/* Fills *@ours, which starts as all zeroes, from the caller's options or NULL. */
#define opts_read(ours, theirs) ((theirs) ? opts_import(ours, sizeof(*(ours)), theirs) : 0)
/* Fills as much of the caller's info struct as it has room for. */
#define info_write(theirs, ours) opts_export(theirs, ours, sizeof(*(ours)))

int check_flags(unsigned int flags, unsigned int known);

#endif /* CORE_OPTS_H */
