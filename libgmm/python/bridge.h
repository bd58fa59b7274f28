/* SPDX-License-Identifier: MIT */
/*
 * What the Python package cannot do through ctypes, mainly code that runs when a
 * tensor is destroyed. That may happen on any thread, while an exception is being
 * raised, or after the interpreter has shut down, where no Python callback is safe.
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

/* Shared between a long call and the Python thread that waits for it. */
struct gmm_py_progress {
	uint64_t done;
	uint64_t total;
	int stop;
};

/* A gmm_progress_fn that fills in a struct gmm_py_progress, and cancels once its @stop is set. */
int gmm_py_store_progress(void *progress, uint64_t done, uint64_t total);

/* While @failed is set, an exit status of 0 becomes 1. Caller holds the GIL. */
void gmm_py_fail_at_exit(int failed);

/* Points the parts' names into @names, which holds @count strings, each ended by a NUL. */
void gmm_py_name_parts(struct gmm_part *parts, size_t count, const char *names);

enum gmm_py_probe_kind {
	GMM_PY_PROBE_BYTES,
	GMM_PY_PROBE_ATTRIBUTE,
	GMM_PY_PROBE_ITEM,
};

/* Reads @size bytes at @at; or the address of the attribute or dict item @key of the object @at. */
struct gmm_py_probe {
	void *at;
	PyObject *key;
	uint32_t size;
	uint32_t kind;
};

/*
 * Returns whether the probes, in order, read the bytes at @expected. It stops at the first that does
 * not, so a probe may use an address that an earlier one has confirmed. Caller holds the GIL.
 */
int gmm_py_unchanged(const struct gmm_py_probe *probes, size_t count, const char *expected);

/* The functions below need the GIL. On failure they set an exception and return NULL. */

/*
 * Returns an object that frees @id when it is destroyed, and keeps @context alive until
 * then. With @purge, that also returns free pages of the host pool to the system.
 */
PyObject *gmm_py_own_id(PyObject *context, struct gmm *gmm, gmm_id id, int purge);

/*
 * Returns an object that keeps @object alive. The cycle collector cannot see that reference,
 * so it never finalizes @object before the result's owner.
 */
PyObject *gmm_py_keep(PyObject *object);

/* Returns a DLPack capsule that keeps @owner alive: version 1.1 if @versioned, else unversioned. */
PyObject *gmm_py_export(PyObject *owner, const struct dl_tensor *tensor, int versioned);

/* Returns NumPy's __array_interface__ for an unversioned capsule that has not been consumed. */
PyObject *gmm_py_array_interface(PyObject *capsule);

/*
 * Return an entry as (name, dtype, shape, bytes, flags, view_of, offset, strides, aligned,
 * data_index), or None if there is no such entry.
 */
PyObject *gmm_py_entry(const struct gmm_checkpoint *checkpoint, size_t index);
PyObject *gmm_py_find_entry(const struct gmm_checkpoint *checkpoint, const char *name);

/* Returns a list of the entries' names. */
PyObject *gmm_py_entry_names(const struct gmm_checkpoint *checkpoint);

/* Returns a list of the bytes that a load with @opts reads of each entry; -1 for a tie or view. */
PyObject *gmm_py_entry_sizes(const struct gmm_checkpoint *checkpoint,
			     const struct gmm_load_opts *opts);

/* Returns a Python list of the names. A load has too many tensors to loop over in Python. */
PyObject *gmm_py_names(const struct gmm_list *list);

/*
 * Returns a Python list with an unversioned capsule for each host tensor of a load.
 * @codes maps dtypes to DLPack's type codes. The item is None if the tensor's code is -1,
 * or if it overlaps another, is empty or may have had dimensions merged.
 *
 * With @gmm, each capsule takes ownership of its id, so on failure some ids have been freed.
 * Without it, offsets are relative to @base. Either way the capsules keep @owner alive.
 */
PyObject *gmm_py_export_list(PyObject *owner, struct gmm *gmm, char *base,
			     const struct gmm_list *list, const int8_t *codes);

#endif /* PYTHON_BRIDGE_H */
