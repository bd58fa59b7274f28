// SPDX-License-Identifier: MIT
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include "bridge.h"

/* From Python's stable ABI, so that one build serves every version and needs no headers. */
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);
int Py_IsInitialized(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
PyObject *PyErr_NoMemory(void);
PyObject *PyCapsule_New(void *pointer, const char *name, void (*destructor)(PyObject *));
void *PyCapsule_GetPointer(PyObject *capsule, const char *name);
int PyCapsule_IsValid(PyObject *capsule, const char *name);

PyObject *PyList_New(ssize_t size);
int PyList_SetItem(PyObject *list, ssize_t index, PyObject *item);
PyObject *PyUnicode_FromString(const char *text);
PyObject *Py_BuildValue(const char *format, ...);
int PyList_Append(PyObject *list, PyObject *item);
PyObject *PyTuple_New(ssize_t size);
int PyTuple_SetItem(PyObject *tuple, ssize_t index, PyObject *item);
PyObject *PyLong_FromLongLong(long long value);
PyObject *PyLong_FromVoidPtr(void *pointer);

#define POOL_KEEP_BYTES (256ULL << 20)
#define DL_CPU 1
#define DL_BOOL 6
#define ID_OWNER "libgmm.id_owner"
#define KEEPER "libgmm.keeper"
#define UNVERSIONED "dltensor"
#define VERSIONED "dltensor_versioned"

int gmm_py_store_progress(void *progress, uint64_t done, uint64_t total)
{
	struct gmm_py_progress *p = progress;

	__atomic_store_n(&p->total, total, __ATOMIC_RELAXED);
	__atomic_store_n(&p->done, done, __ATOMIC_RELAXED);
	return __atomic_load_n(&p->stop, __ATOMIC_RELAXED);
}

static bool exit_fails;

/* Python's own exit handlers cannot set the status. glibc lets this one call exit() again. */
static void check_exit(int status, void *unused)
{
	if (!status && exit_fails)
		exit(EXIT_FAILURE);
}

void gmm_py_fail_at_exit(int failed)
{
	static bool registered;

	exit_fails = failed;
	if (failed && !registered)
		registered = !on_exit(check_exit, NULL);
}

struct id_owner {
	PyObject *context;
	struct gmm *gmm;
	gmm_id id;
	bool purge;
};

/*
 * Python's users expect memory back when they drop a tensor, and their framework cannot
 * use what the pool keeps. A trim alone would wait for the last tensor of the load.
 */
static void destroy_id_owner(PyObject *capsule)
{
	struct id_owner *id_owner = PyCapsule_GetPointer(capsule, ID_OWNER);

	/* In a forked child these calls fail, and the memory stays allocated. */
	if (!gmm_free(id_owner->gmm, id_owner->id) && id_owner->purge)
		gmm_pool_purge(id_owner->gmm, POOL_KEEP_BYTES);
	Py_DecRef(id_owner->context);
	free(id_owner);
}

PyObject *gmm_py_own_id(PyObject *context, struct gmm *gmm, gmm_id id, int purge)
{
	struct id_owner *id_owner = malloc(sizeof(*id_owner));
	PyObject *capsule;

	if (!id_owner)
		return PyErr_NoMemory();
	capsule = PyCapsule_New(id_owner, ID_OWNER, destroy_id_owner);
	if (!capsule) {
		free(id_owner);
		return NULL;
	}
	*id_owner = (struct id_owner){ context, gmm, id, purge };
	Py_IncRef(context);
	return capsule;
}

static void destroy_keeper(PyObject *capsule)
{
	Py_DecRef(PyCapsule_GetPointer(capsule, KEEPER));
}

PyObject *gmm_py_keep(PyObject *object)
{
	PyObject *capsule = PyCapsule_New(object, KEEPER, destroy_keeper);

	if (capsule)
		Py_IncRef(object);
	return capsule;
}

/* DLManagedTensor or DLManagedTensorVersioned, then the shape and the strides. */
struct managed_tensor {
	union {
		struct {
			struct dl_tensor tensor;
			void *manager;
			void (*deleter)(struct managed_tensor *managed);
		} unversioned;
		struct {
			uint32_t major;
			uint32_t minor;
			void *manager;
			void (*deleter)(struct managed_tensor *managed);
			uint64_t flags;
			struct dl_tensor tensor;
		} versioned;
	};
	PyObject *owner;
	int64_t dims[];
};

static void delete_managed(struct managed_tensor *managed)
{
	if (Py_IsInitialized()) {
		int state = PyGILState_Ensure();

		Py_DecRef(managed->owner);
		PyGILState_Release(state);
	}
	free(managed);
}

/* A consumer renames the capsule, and calls the deleter itself. */
static void destroy_capsule(PyObject *capsule)
{
	if (PyCapsule_IsValid(capsule, UNVERSIONED))
		delete_managed(PyCapsule_GetPointer(capsule, UNVERSIONED));
	else if (PyCapsule_IsValid(capsule, VERSIONED))
		delete_managed(PyCapsule_GetPointer(capsule, VERSIONED));
}

PyObject *gmm_py_export(PyObject *owner, const struct dl_tensor *tensor, int versioned)
{
	size_t bytes = tensor->ndim * sizeof(int64_t);
	struct managed_tensor *managed = calloc(1, sizeof(*managed) + 2 * bytes);
	struct dl_tensor copy = *tensor;
	PyObject *capsule;

	if (!managed)
		return PyErr_NoMemory();
	copy.shape = memcpy(managed->dims, tensor->shape, bytes);
	copy.strides = memcpy(managed->dims + tensor->ndim, tensor->strides, bytes);
	if (versioned) {
		managed->versioned.major = 1;
		managed->versioned.minor = 1;
		managed->versioned.deleter = delete_managed;
		managed->versioned.tensor = copy;
	} else {
		managed->unversioned.deleter = delete_managed;
		managed->unversioned.tensor = copy;
	}
	capsule = PyCapsule_New(managed, versioned ? VERSIONED : UNVERSIONED, destroy_capsule);
	if (!capsule) {
		free(managed);
		return NULL;
	}
	managed->owner = owner;
	Py_IncRef(owner);
	return capsule;
}

/* Takes ownership of @item. If it is NULL, releases @list and returns NULL. */
static PyObject *set_item(PyObject *list, size_t index, PyObject *item)
{
	if (item && !PyList_SetItem(list, (ssize_t)index, item))
		return list;
	Py_DecRef(list);
	return NULL;
}

PyObject *gmm_py_names(const struct gmm_list *list)
{
	PyObject *names = PyList_New((ssize_t)list->count);

	for (size_t i = 0; names && i < list->count; i++)
		names = set_item(names, i, PyUnicode_FromString(list->names[i]));
	return names;
}

/* Returns a tuple of @count values, each multiplied by @scale. */
static PyObject *int_tuple(const int64_t *values, size_t count, int64_t scale)
{
	PyObject *tuple = PyTuple_New((ssize_t)count);

	for (size_t i = 0; tuple && i < count; i++) {
		PyObject *item = PyLong_FromLongLong(values[i] * scale);

		if (!item || PyTuple_SetItem(tuple, (ssize_t)i, item)) {
			Py_DecRef(tuple);
			return NULL;
		}
	}
	return tuple;
}

PyObject *gmm_py_array_interface(PyObject *capsule)
{
	const struct managed_tensor *managed = PyCapsule_GetPointer(capsule, UNVERSIONED);
	const struct dl_tensor *t;
	char type[8];

	if (!managed)
		return NULL;
	t = &managed->unversioned.tensor;
	snprintf(type, sizeof(type), "=%c%d", t->code <= DL_BOOL ? "iufVVcb"[t->code] : 'V',
		 t->bits / 8);
	return Py_BuildValue("{si ss s(Ni) sN sN}", "version", 3, "typestr", type, "data",
			     PyLong_FromVoidPtr(t->data), 0, "shape",
			     int_tuple(t->shape, t->ndim, 1), "strides",
			     int_tuple(t->strides, t->ndim, t->bits / 8));
}

static bool is_aligned(const struct gmm_entry *entry)
{
	return !(entry->file_offset % ((gmm_dtype_bits(entry->dtype) + 7) / 8));
}

PyObject *gmm_py_entry(const struct gmm_checkpoint *checkpoint, size_t index)
{
	struct gmm_entry e = { .size = sizeof(e) };

	if (gmm_checkpoint_entry(checkpoint, index, &e))
		return Py_BuildValue("");
	return Py_BuildValue("(sINKIzKNin)", e.name, e.dtype, int_tuple(e.shape, e.ndim, 1),
			     (unsigned long long)e.bytes, e.flags, e.view_of,
			     (unsigned long long)e.offset,
			     e.strides ? int_tuple(e.strides, e.ndim, 1) : Py_BuildValue(""),
			     is_aligned(&e), (ssize_t)e.data_index);
}

PyObject *gmm_py_find_entry(const struct gmm_checkpoint *checkpoint, const char *name)
{
	size_t index;

	if (gmm_checkpoint_find(checkpoint, name, &index))
		return Py_BuildValue("");
	return gmm_py_entry(checkpoint, index);
}

static PyObject *name_of(const struct gmm_entry *entry, const struct gmm_load_opts *opts)
{
	return PyUnicode_FromString(entry->name);
}

static PyObject *size_of(const struct gmm_entry *entry, const struct gmm_load_opts *opts)
{
	bool verified = (entry->flags & GMM_ENTRY_CHECKSUMS) && !(opts->flags & GMM_LOAD_NO_VERIFY);
	bool cast = opts->dtype && opts->dtype != entry->dtype;
	bool unread = (opts->flags & GMM_LOAD_MAP) && !verified && !cast && is_aligned(entry);

	if (entry->view_of)
		return PyLong_FromLongLong(-1);
	return PyLong_FromLongLong(unread ? 0 : (long long)entry->bytes);
}

static PyObject *
list_entries(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts,
	     PyObject *(*field)(const struct gmm_entry *, const struct gmm_load_opts *))
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	PyObject *list = PyList_New(0);

	for (size_t i = 0; list && !gmm_checkpoint_entry(checkpoint, i, &entry); i++) {
		PyObject *item = field(&entry, opts);

		if (!item || PyList_Append(list, item)) {
			Py_DecRef(list);
			list = NULL;
		}
		Py_DecRef(item);
	}
	return list;
}

PyObject *gmm_py_entry_names(const struct gmm_checkpoint *checkpoint)
{
	return list_entries(checkpoint, NULL, name_of);
}

PyObject *gmm_py_entry_sizes(const struct gmm_checkpoint *checkpoint,
			     const struct gmm_load_opts *opts)
{
	return list_entries(checkpoint, opts, size_of);
}

void gmm_py_name_parts(struct gmm_part *parts, size_t count, const char *names)
{
	for (size_t i = 0; i < count; i++, names += strlen(names) + 1)
		parts[i].name = names;
}

/* A range that no other tensor may overlap if this one is to be exported. */
struct span {
	uint64_t start, end;
	size_t index;
};

static int by_start(const void *left, const void *right)
{
	const struct span *a = left, *b = right;

	return (a->start > b->start) - (a->start < b->start);
}

/* Returns the tensor's bytes, or with @by_id its id, since no two capsules may free one id. */
static struct span span_of(const struct gmm_list *list, size_t index, bool by_id)
{
	const struct gmm_tensor *t = &list->tensors[index];
	uint64_t elements = gmm_tensor_count(t) ? 1 : 0;

	if (by_id)
		return (struct span){ t->id, t->id + 1, index };
	for (uint32_t i = 0; elements && i < t->ndim; i++)
		elements += (t->shape[i] - 1) * t->strides[i];
	return (struct span){ t->offset, t->offset + elements * gmm_dtype_bits(t->dtype) / 8,
			      index };
}

static PyObject *export_one(PyObject *owner, struct gmm *gmm, char *base, struct gmm_tensor *t,
			    int8_t code)
{
	struct dl_tensor tensor = { .device_type = DL_CPU,
				    .ndim = (int32_t)t->ndim,
				    .code = code,
				    .bits = gmm_dtype_bits(t->dtype),
				    .lanes = 1,
				    .shape = t->shape,
				    .strides = t->strides };
	PyObject *id_owner, *capsule;

	if (code < 0 || t->ndim == GMM_MAX_DIMS || !gmm_tensor_count(t))
		return Py_BuildValue("");
	/* The id is new and no other code has it, so this cannot fail. */
	if (gmm)
		gmm_address(gmm, t->id, (void **)&base);
	tensor.data = base + t->offset;
	if (!gmm)
		return gmm_py_export(owner, &tensor, 0);

	id_owner = gmm_py_own_id(owner, gmm, t->id, true);
	capsule = id_owner ? gmm_py_export(id_owner, &tensor, 0) : NULL;
	Py_DecRef(id_owner);
	return capsule;
}

PyObject *gmm_py_export_list(PyObject *owner, struct gmm *gmm, char *base,
			     const struct gmm_list *list, const int8_t *codes)
{
	struct span *spans = calloc(list->count + 1, sizeof(*spans));
	PyObject *capsules;
	uint64_t end = 0;

	if (!spans)
		return PyErr_NoMemory();
	for (size_t i = 0; i < list->count; i++)
		spans[i] = span_of(list, i, gmm);
	qsort(spans, list->count, sizeof(*spans), by_start);
	spans[list->count].start = UINT64_MAX;

	capsules = PyList_New((ssize_t)list->count);
	for (const struct span *s = spans; capsules && s < spans + list->count; s++) {
		struct gmm_tensor *t = &list->tensors[s->index];
		bool exclusive = end <= s->start && s->end <= s[1].start;

		end = s->end > end ? s->end : end;
		capsules =
			set_item(capsules, s->index,
				 export_one(owner, gmm, base, t, exclusive ? codes[t->dtype] : -1));
	}
	free(spans);
	return capsules;
}
