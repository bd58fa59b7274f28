/* SPDX-License-Identifier: MIT */
/* What pins.c, which keeps the table of pins, shares with stale.c, which acts on the stale ones. */
#ifndef PIN_TABLE_H
#define PIN_TABLE_H

#include <pthread.h>

#include "core/span.h"
#include "watch.h"

struct pin {
	struct span bytes; /* in the tree of all pins */
	struct span stale; /* the same, in pins_stale unless @cause is WATCH_VALID */
	uint64_t number;
	uint64_t handle; /* in gmm.ko, or 0 */
	uint64_t module_pinned; /* its size, if gmm.ko pins it */
	int tracked; /* what tracking it returned: an errno, or enum gmm_range_flags */
	CUcontext context;
	unsigned int flags; /* of cuMemHostRegister() */
	enum watch_cause cause;
	bool allocated;
	bool dropped; /* by a repair. The program does not know, and may yet unregister it */
};

/* The driver's own functions, for use under the lock. All are set once there is a pin. */
struct pin_driver {
	typeof(cuCtxPopCurrent) *_Atomic pop;
	typeof(cuCtxPushCurrent) *_Atomic push;
	typeof(cuCtxSynchronize) *_Atomic synchronize;
	typeof(cuMemHostRegister) *_Atomic reg;
	typeof(cuMemHostUnregister) *_Atomic unreg;
	typeof(cuStreamIsCapturing) *_Atomic is_capturing;
};

extern struct pin_driver pin_driver;
extern struct span *pins_stale;

/* Takes the lock, and brings each pin's cause up to date. */
void pins_lock(void);
void pins_unlock(void);

/* The caller of each of these holds the lock. */

void pin_set_cause(struct pin *pin, enum watch_cause cause);
/* Unregisters a stale pin, and if @renew registers its present pages. Returns whether all worked. */
bool pin_unregister(struct pin *pin, bool renew);

#endif /* PIN_TABLE_H */
