/* SPDX-License-Identifier: GPL-2.0 */
/* Stands between the library and all that gives it memory or threads. */
#ifndef WRAP_H
#define WRAP_H

#include <stdatomic.h>
#include <stdbool.h>

#define MAX_FRAMES 32

/* Allocations count only while @armed. Number @nth fails, and so do later ones if @lasting. */
struct shortage {
	atomic_bool armed, lasting;
	atomic_ulong count;
	unsigned long nth;

	/* Where number @nth was made. */
	void *frames[MAX_FRAMES];
	atomic_int depth;
	bool went_on; /* the same call allocated again after it */
};

/* What the library has not given back. */
struct holdings {
	atomic_long blocks, mapped_bytes, threads;
};

extern struct shortage *shortage;
extern struct holdings held;

#endif /* WRAP_H */
