// SPDX-License-Identifier: MIT
/* Compares Python's and PyTorch's objects with a snapshot; see libgmm/torch/_snapshot.py. */
#include <string.h>

#include "bridge.h"

/* From Python's stable ABI. */
void Py_DecRef(PyObject *object);
void PyErr_Clear(void);
PyObject *PyDict_GetItem(PyObject *dict, PyObject *key);
PyObject *PyObject_GenericGetAttr(PyObject *object, PyObject *name);

/* Returns a borrowed reference, or NULL. */
static PyObject *look_up(const struct gmm_py_probe *probe)
{
	PyObject *found;

	if (probe->kind == GMM_PY_PROBE_ITEM)
		return PyDict_GetItem(probe->at, probe->key);
	found = PyObject_GenericGetAttr(probe->at, probe->key);
	if (found)
		Py_DecRef(found);
	else
		PyErr_Clear();
	return found;
}

int gmm_py_unchanged(const struct gmm_py_probe *probes, size_t count, const char *expected)
{
	for (const struct gmm_py_probe *probe = probes; probe < probes + count; probe++) {
		void *found = probe->kind == GMM_PY_PROBE_BYTES ? NULL : look_up(probe);
		const void *now = probe->kind == GMM_PY_PROBE_BYTES ? probe->at : &found;

		/* Most are one word, for which this needs no call. */
		if (probe->size == sizeof(found) ? memcmp(now, expected, sizeof(found)) != 0 :
						   memcmp(now, expected, probe->size) != 0)
			return 0;
		expected += probe->size;
	}
	return 1;
}
