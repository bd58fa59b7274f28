// SPDX-License-Identifier: MIT
/* The storages that a pickle refers to by persistent ids, and their dtypes. */
#include <string.h>

#include "checkpoint/torch/torch_file.h"

/* A dtype without a storage class is saved as an untyped storage, and named by the tensor. */
static const struct torch_dtype dtypes[] = {
	{ "uint8", "ByteStorage", 1, GMM_U8 },
	{ "float32", "FloatStorage", 4, GMM_F32 },
	{ "bfloat16", "BFloat16Storage", 2, GMM_BF16 },
	{ "float16", "HalfStorage", 2, GMM_F16 },
	{ "float64", "DoubleStorage", 8, GMM_F64 },
	{ "int64", "LongStorage", 8, GMM_I64 },
	{ "int32", "IntStorage", 4, GMM_I32 },
	{ "int16", "ShortStorage", 2, GMM_I16 },
	{ "int8", "CharStorage", 1, GMM_I8 },
	{ "bool", "BoolStorage", 1, GMM_BOOL },
	{ "complex64", "ComplexFloatStorage", 8, GMM_C64 },
	{ "complex128", "ComplexDoubleStorage", 16 },
	{ "qint8", "QInt8Storage", 1 },
	{ "qint32", "QInt32Storage", 4 },
	{ "quint8", "QUInt8Storage", 1 },
	{ "quint4x2", "QUInt4x2Storage", 1 },
	{ "quint2x4", "QUInt2x4Storage", 1 },
	{ "uint16", NULL, 2, GMM_U16 },
	{ "uint32", NULL, 4, GMM_U32 },
	{ "uint64", NULL, 8, GMM_U64 },
	{ "float8_e5m2", NULL, 1, GMM_F8_E5M2 },
	{ "float8_e4m3fn", NULL, 1, GMM_F8_E4M3 },
	{ "float8_e5m2fnuz", NULL, 1, GMM_F8_E5M2FNUZ },
	{ "float8_e4m3fnuz", NULL, 1, GMM_F8_E4M3FNUZ },
	{ "float8_e8m0fnu", NULL, 1, GMM_F8_E8M0 },
	{ "float4_e2m1fn_x2", NULL, 1, GMM_F4 },
};

const struct torch_dtype *torch_dtype_of(const struct pickle *p, const struct pickle_value *global)
{
	for (const struct torch_dtype *type = dtypes; type < dtypes + ARRAY_SIZE(dtypes); type++)
		if (pickle_is_global(p, global, "torch", type->name))
			return type;
	return NULL;
}

static const struct torch_dtype *dtype_of_class(const struct pickle *p,
						const struct pickle_value *class)
{
	if (pickle_is_global(p, class, "torch.storage", "UntypedStorage") ||
	    pickle_is_global(p, class, "torch.storage", "_UntypedStorage"))
		return dtypes;
	for (const struct torch_dtype *type = dtypes; type->storage_class; type++)
		if (pickle_is_global(p, class, "torch", type->storage_class) ||
		    pickle_is_global(p, class, "torch.cuda", type->storage_class))
			return type;
	return NULL;
}

enum id_field {
	ID_KIND,
	ID_CLASS,
	ID_KEY,
	ID_DEVICE,
	ID_COUNT,
	ID_VIEW,
	NR_ID_FIELDS,
};

static bool to_bytes(const struct pickle_value *count, uint32_t width, uint64_t *bytes)
{
	return count->type == PICKLE_INT && count->integer >= 0 &&
	       !__builtin_mul_overflow(count->integer, width, bytes);
}

static int by_key(const void *left, const void *right)
{
	const struct torch_storage *a = left, *b = right;

	return compare(a->key_length, b->key_length) ?: memcmp(a->key, b->key, a->key_length);
}

static int by_key_and_position(const void *left, const void *right)
{
	const struct torch_storage *a = left, *b = right;

	return by_key(a, b) ?: compare(a->value, b->value);
}

static int add_storage(struct torch_file *file, uint32_t index)
{
	const struct pickle *p = &file->pickle;
	struct torch_storage storage = { .value = index };
	struct pickle_value *id[NR_ID_FIELDS];
	const struct torch_dtype *type;

	pickle_unpack(p, pickle_at(p, pickle_at(p, index)->args), id, NR_ID_FIELDS);
	/* The legacy format keeps the source code of each module's class. */
	if (pickle_is_string(p, id[ID_KIND], "module"))
		return 0;
	if (!pickle_is_string(p, id[ID_KIND], "storage") || id[ID_KEY]->type != PICKLE_STRING ||
	    id[ID_KEY]->length > TORCH_TEXT_MAX)
		return fail(-EBADMSG, "its pickle refers to something other than a storage");
	type = dtype_of_class(p, id[ID_CLASS]);
	if (!type)
		return fail(-EBADMSG, "it has a storage of the unknown class %s",
			    torch_describe(p, id[ID_CLASS], (char[TORCH_TEXT_MAX]){}));
	if (!to_bytes(id[ID_COUNT], type->width, &storage.size))
		return fail(-EBADMSG, "the size of one of its storages is invalid");
	storage.key = p->bytes + id[ID_KEY]->at;
	storage.key_length = id[ID_KEY]->length;
	storage.width = type->width;
	pickle_at(p, index)->marked = true;
	return vec_push(&file->storages, storage);
}

int torch_list_storages(struct torch_file *file)
{
	struct torch_storage *storages;
	size_t kept = 0;
	int ret = 0;

	for (uint32_t i = 0; i < file->pickle.values.count && !ret; i++)
		if (pickle_at(&file->pickle, i)->type == PICKLE_PERSISTENT)
			ret = add_storage(file, i);
	if (ret)
		return ret;

	/* As for PyTorch, the first reference to a storage gives its size. */
	vec_sort(&file->storages, by_key_and_position);
	storages = file->storages.at;
	for (size_t i = 0; i < file->storages.count; i++)
		if (!kept || by_key(&storages[kept - 1], &storages[i]))
			storages[kept++] = storages[i];
	file->storages.count = kept;
	return 0;
}

struct torch_storage *torch_find_storage(const struct torch_file *file, const char *key,
					 size_t length)
{
	if (!file->storages.count)
		return NULL;
	const struct torch_storage wanted = { key, length };

	return bsearch(&wanted, file->storages.at, file->storages.count,
		       sizeof(struct torch_storage), by_key);
}

int torch_view_storage(const struct torch_file *file, const struct pickle_value *persistent,
		       struct torch_storage_view *view)
{
	const struct pickle *p = &file->pickle;
	struct pickle_value *id[NR_ID_FIELDS], *range[3];
	uint64_t room;

	if (!torch_is_array(p, persistent) || persistent->type != PICKLE_PERSISTENT)
		return fail(-EBADMSG, "it has no storage");
	pickle_unpack(p, pickle_at(p, persistent->args), id, NR_ID_FIELDS);
	view->storage = torch_find_storage(file, p->bytes + id[ID_KEY]->at, id[ID_KEY]->length);
	view->type = dtype_of_class(p, id[ID_CLASS]);
	view->start = 0;
	view->size = room = view->storage->size;
	if (id[ID_VIEW]->type == PICKLE_NONE)
		return 0;

	pickle_unpack(p, id[ID_VIEW], range, ARRAY_SIZE(range));
	if (!to_bytes(range[1], view->type->width, &view->start) ||
	    !to_bytes(range[2], view->type->width, &view->size) || view->start > room ||
	    view->size > room - view->start)
		return fail(-EBADMSG, "its storage reaches outside the one that it is a view of");
	return 0;
}
