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

/* These are called with the GIL, and return NULL with an exception set. */

/* An object that frees @id when it dies, and keeps @context alive until then. */
PyObject *gmm_py_claim(PyObject *context, struct gmm *gmm, gmm_id id);

/* A DLPack capsule that keeps @owner alive: of version 1.1 if @versioned, else unversioned. */
PyObject *gmm_py_export(PyObject *owner, const struct dl_tensor *tensor, int versioned);

#endif /* PYTHON_BRIDGE_H */
