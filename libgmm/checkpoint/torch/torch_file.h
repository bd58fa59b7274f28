/* SPDX-License-Identifier: MIT */
/*
 * A file that torch.save wrote: a pickle, and the storages that its tensors refer to. A container,
 * zip.c or legacy.c, finds both. names.c then lists what the pickle holds, and entries.c turns
 * that into a shard's entries and views. Documentation/torch-files.rst has the rules.
 */
#ifndef CHECKPOINT_TORCH_TORCH_FILE_H
#define CHECKPOINT_TORCH_TORCH_FILE_H

#include "checkpoint/shard.h"
#include "checkpoint/torch/pickle.h"

#define TORCH_DIMS_MAX 64

struct torch_storage {
	const char *key; /* in the pickle's bytes, without a NUL */
	uint32_t key_length;
	uint32_t value; /* the first that refers to it */
	uint32_t width; /* of an element */
	uint64_t size;
	/* The container sets the rest. */
	uint64_t offset;
	uint32_t crc; /* 0 if it has none */
};

struct torch_tensor {
	uint32_t name; /* in the file's text */
	uint32_t dtype, ndim;
	uint32_t dims; /* in the file's dims: its shape, and then its strides */
	const struct torch_storage *storage;
	uint64_t start, end; /* the bytes of the storage that it spans */
	uint64_t size; /* if it were dense */
	bool dense;
};

/* A value that is not an entry. */
struct torch_note {
	uint32_t name, value, length; /* in the file's text */
	bool unsupported; /* it is a tensor or an array, and @value says which kind */
};

struct torch_file {
	struct source *source;
	struct pickle pickle;
	uint32_t root;
	VEC(struct torch_storage) storages; /* sorted by key */
	VEC(struct torch_tensor) tensors;
	VEC(int64_t) dims;
	VEC(struct torch_note) notes;
	VEC(char) text; /* strings, each with a NUL */
	uint64_t steps; /* the work that listing has taken */
};

/* Each reads the pickle, and lists and places the storages. */
int torch_read_zip(struct torch_file *file);
int torch_read_legacy(struct torch_file *file);

/* The size of a zip member's local header, which is the largest that is read this way. */
#define TORCH_HEADER_SIZE 30

/* The few bytes in front of a storage. */
struct torch_header {
	uint64_t offset;
	size_t owner; /* for the caller */
	char bytes[TORCH_HEADER_SIZE];
};

/* Sorts @headers by offset and reads @size bytes for each, with many reads in flight. */
int torch_read_headers(struct source *source, struct torch_header *headers, size_t count,
		       size_t size);

struct torch_dtype {
	const char *name, *storage_class;
	uint32_t width, dtype; /* @dtype is 0 if gmm lacks it */
};

/* Returns NULL unless @global is a dtype, such as torch.float32, that gmm has heard of. */
const struct torch_dtype *torch_dtype_of(const struct pickle *pickle,
					 const struct pickle_value *global);

/* A storage as one persistent id refers to it. Old files have views of storages. */
struct torch_storage_view {
	const struct torch_storage *storage;
	const struct torch_dtype *type;
	uint64_t start, size;
};

/* Lists each storage that the pickle refers to, and marks the values that do. */
int torch_list_storages(struct torch_file *file);
/* Returns NULL if there is none. */
struct torch_storage *torch_find_storage(const struct torch_file *file, const char *key,
					 size_t length);
int torch_view_storage(const struct torch_file *file, const struct pickle_value *persistent,
		       struct torch_storage_view *view);

/* What a storage, a tensor or an array turns out to be. */
struct torch_rebuilt {
	struct torch_tensor tensor; /* but for its name */
	char unsupported[96]; /* if it is not empty, there is no tensor */
	struct pickle_value *attributes; /* of a parameter or a subclass; or NULL */
};

/* Returns whether @value is a storage, a tensor or an array, of whatever kind. */
bool torch_is_array(const struct pickle *pickle, const struct pickle_value *value);
int torch_rebuild(struct torch_file *file, const struct pickle_value *array,
		  struct torch_rebuilt *out);

#define TORCH_TEXT_MAX 256

/* Returns @object's class or function, which need not be a global. */
const struct pickle_value *torch_class_of(const struct pickle *pickle,
					  const struct pickle_value *object);
/* Describes a value that is no string and no container, such as "0.5" or "<argparse.Namespace>". */
const char *torch_describe(const struct pickle *pickle, const struct pickle_value *value,
			   char text[TORCH_TEXT_MAX]);

/* Fills in the tensors and the notes. */
int torch_list_names(struct torch_file *file);
/* Fills in @shard, whose strings then point into the file's text. */
int torch_make_entries(struct torch_file *file, struct shard *shard);

#endif /* CHECKPOINT_TORCH_TORCH_FILE_H */
