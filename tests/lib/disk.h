/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Interposes libc's file system calls, to run a save on limited mounts and with injected faults.
 * Each call that changes the disk is a *step*. fsync() only updates the dirty state, which is
 * faster.
 */
#ifndef DISK_H
#define DISK_H

#include <stdbool.h>
#include <stddef.h>

enum mount_lacks {
	NO_TMPFILE = 1 << 0,
	NO_FALLOCATE = 1 << 1, /* nor ftruncate() */
	NO_SEEKING = 1 << 2,
	NO_RENAME = 1 << 3,
	OBJECT_STORE = NO_TMPFILE | NO_FALLOCATE | NO_SEEKING | NO_RENAME,
};

enum accident {
	DISK_KILL,
	DISK_FULL,
	DISK_LOST_REPLY, /* a rename succeeds but returns an error; other steps fail */
};

struct disk {
	unsigned int lacks;
	size_t most_per_write; /* if set, every third write is interrupted too */
	bool sparse; /* zeroes are not written */

	enum accident accident;
	unsigned int accident_at; /* a step, from 1 */
	/* Called before each step. Only writes have a size. */
	void (*hook)(const char *call, size_t size);

	_Atomic unsigned int steps, syncs, naps;
	bool hurried; /* usleep() only counts @naps */
	const char *hazard; /* a step that relied on what a power cut could still undo */
};

extern struct disk disk;

/* Whether a power cut now would undo nothing that a reader sees. */
bool disk_is_durable(void);
/* Resets the settings and the dirty state. */
void disk_reset(void);

#endif /* DISK_H */
