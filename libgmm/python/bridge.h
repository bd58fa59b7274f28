/* SPDX-License-Identifier: MIT */
/*
 * What the Python package cannot do through ctypes: code that runs when a tensor
 * dies. That may be on any thread, while an exception is being raised, or after
 * the interpreter has gone, and a Python callback is safe in none of those.
 */
#ifndef PYTHON_BRIDGE_H
#define PYTHON_BRIDGE_H

#include <libgmm.h>

typedef struct _object PyObject;

/* DLPack's DLTensor. */
struct dl_tensor {
	void *data;
	int32_t device_type;
	int32_t device_id;
	int32_t ndim;
	uint8_t code;
	uint8_t bits;
	uint16_t lanes;
	int64_t *shape;
	int64_t *strides;
	uint64_t byte_offset;
};

/* A gmm_progress_fn that cancels once the int at @stop is set. */
int gmm_py_cancelled(void *stop, uint64_t done, uint64_t total);

/* While @failed is set, an exit of this process with status 0 becomes one with 1. Needs the GIL. */
void gmm_py_fail_at_exit(int failed);

/* The rest are called with the GIL, and return NULL with an exception set. */

/*
 * An object that frees @id when it dies, and keeps @context alive until then. With @loaded,
 * the pages of host storage then go back to the system.
 */
PyObject *gmm_py_own_id(PyObject *context, struct gmm *gmm, gmm_id id, int loaded);

/* A DLPack capsule that keeps @owner alive: of version 1.1 if @versioned, else unversioned. */
PyObject *gmm_py_export(PyObject *owner, const struct dl_tensor *tensor, int versioned);

/*
 * For a list from a load, whose tensors are too many to be handled one by one in
 * Python. Each of these gives a Python list with an item for each tensor.
 */

PyObject *gmm_py_names(const struct gmm_list *list);

/*
 * Unversioned capsules of host tensors. A tensor that overlaps another, is empty or may
 * have lost dimensions gets None instead, as does one whose dtype has -1 in @codes,
 * which holds DLPack's type codes.
 *
 * With @gmm each capsule frees its id in the end, and on failure some have been freed.
 * Without it the offsets count from @base. Either way the capsules keep @owner alive.
 */
PyObject *gmm_py_export_list(PyObject *owner, struct gmm *gmm, char *base,
			     const struct gmm_list *list, const int8_t *codes);

#endif /* PYTHON_BRIDGE_H */
