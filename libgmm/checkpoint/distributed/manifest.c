// SPDX-License-Identifier: MIT
/* Parses a manifest: the items, their chunks, and the files that have them. */
#include <stdio.h>

#include "checkpoint/distributed/internal.h"
#include "checkpoint/safetensors/parse.h"
#include "tensor/tensor.h"

#define MANIFEST_VERSION 1
#define RANK_MAX 64

enum manifest_key {
	KEY_VERSION,
	KEY_ITEMS,
	KEY_PLANNER_DATA,
	NR_MANIFEST_KEYS,
};

enum item_key {
	KEY_FILE,
	KEY_DTYPE,
	KEY_SIZE,
	KEY_CHUNKS,
	NR_ITEM_KEYS,
};

struct manifest_parser {
	struct assembly *a;
	struct tokenizer t;
	json_t *files; /* the index of each file, by its name */
};

static const char *const torch_dtypes[] = {
	[GMM_BOOL] = "bool",
	[GMM_F4] = "float4_e2m1fn_x2",
	[GMM_U8] = "uint8",
	[GMM_I8] = "int8",
	[GMM_F8_E5M2] = "float8_e5m2",
	[GMM_F8_E4M3] = "float8_e4m3fn",
	[GMM_F8_E8M0] = "float8_e8m0fnu",
	[GMM_F8_E4M3FNUZ] = "float8_e4m3fnuz",
	[GMM_F8_E5M2FNUZ] = "float8_e5m2fnuz",
	[GMM_I16] = "int16",
	[GMM_U16] = "uint16",
	[GMM_F16] = "float16",
	[GMM_BF16] = "bfloat16",
	[GMM_I32] = "int32",
	[GMM_U32] = "uint32",
	[GMM_F32] = "float32",
	[GMM_C64] = "complex64",
	[GMM_F64] = "float64",
	[GMM_I64] = "int64",
	[GMM_U64] = "uint64",
};

static bool find_manifest_keys(const char *text, uint64_t *version,
			       const char *values[NR_MANIFEST_KEYS])
{
	static const char *const keys[] = { "version", "items", "planner_data", NULL };
	struct tokenizer t = distributed_find_state(text, version);

	distributed_find_keys(&t, keys, values);
	return !t.problem && values[KEY_VERSION] && values[KEY_ITEMS] && values[KEY_PLANNER_DATA];
}

bool distributed_is_manifest(const char *text)
{
	const char *values[NR_MANIFEST_KEYS];
	uint64_t version;

	return find_manifest_keys(text, &version, values);
}

static int check_syntax(const struct tokenizer *t)
{
	return t->problem ? fail(-EBADMSG, "it is not a valid manifest: %s", t->problem) : 0;
}

/* Moves to a value that distributed_find_keys() has looked for. */
static bool move_to(struct tokenizer *t, const char *value)
{
	t->at = value ?: t->at;
	return distributed_expect(t, value);
}

static bool is_rank_file(const char *name, const char *kind)
{
	const size_t length = strlen(kind);
	int token = 0, suffix = 0;

	if (strncmp(name, kind, length) != 0)
		return false;
	name += length;
	sscanf(name, "-%*[0-9]-%n%*[0-9a-f]%n", &token, &suffix);
	return suffix == token + 32 && !strcmp(name + suffix, SAFETENSORS_SUFFIX);
}

static int parse_file(struct manifest_parser *p, const char *kind, size_t *index)
{
	const char *name = safetensors_parse_name(&p->t);
	const json_t *known;

	if (!distributed_expect(&p->t, name))
		return check_syntax(&p->t);
	if (!is_rank_file(name, kind))
		return fail(-EBADMSG, "it names the file \"%.200s\", which is no rank's %s", name,
			    kind);
	known = json_object_get(p->files, name);
	*index = known ? (size_t)json_integer_value(known) : p->a->files.count;
	if (known)
		return 0;
	if (*index == SHARDS_MAX)
		return fail(-EBADMSG, "it names too many files; the limit is %d", SHARDS_MAX);
	if (json_object_set_new(p->files, name, json_integer((json_int_t)*index)))
		return no_memory();
	return vec_push(&p->a->files, (struct rank_file){ name });
}

/* Returns how many there are. Stores the first @capacity. */
static size_t parse_sizes(struct tokenizer *t, int64_t *sizes, size_t capacity)
{
	ssize_t count;

	if (!distributed_enter(t, "list"))
		return 0;
	count = safetensors_parse_sizes(t, sizes, capacity);
	distributed_leave(t);
	return distributed_expect(t, count >= 0) ? count : 0;
}

static int parse_dtype(struct tokenizer *t, uint32_t *dtype)
{
	const char *name = distributed_enter(t, "torch.dtype") ? safetensors_parse_name(t) : NULL;

	distributed_leave(t);
	distributed_expect(t, name);
	if (!name)
		return check_syntax(t);
	for (*dtype = 0; *dtype < ARRAY_SIZE(torch_dtypes); ++*dtype)
		if (torch_dtypes[*dtype] && !strcmp(torch_dtypes[*dtype], name))
			return 0;
	return fail(-EBADMSG, "safetensors has no dtype for \"%.40s\"", name);
}

static int parse_shape(struct tokenizer *t, struct whole_tensor *tensor)
{
	struct entry *entry = &tensor->entry;
	int64_t shape[RANK_MAX], *listed;
	const size_t ndim = parse_sizes(t, shape, RANK_MAX);

	if (t->problem)
		return check_syntax(t);
	if (ndim > RANK_MAX)
		return fail(-EBADMSG, "it has %zu dimensions; the limit is %d", ndim, RANK_MAX);
	tensor->shape = new_array(2 * ndim, sizeof(*shape));
	if (!tensor->shape)
		return no_memory();
	memcpy(tensor->shape, shape, ndim * sizeof(*shape));
	entry->shape = listed = memcpy(tensor->shape + ndim, shape, ndim * sizeof(*shape));
	entry->ndim = tensor->ndim = ndim;

	/* PyTorch counts pairs of F4. */
	if (entry->dtype == GMM_F4 && ndim &&
	    __builtin_mul_overflow(shape[ndim - 1], 2, &listed[ndim - 1]))
		return fail(-EBADMSG, "its size overflows");
	return tensor_shape_bytes(entry->dtype, ndim, listed, &entry->size) ? -EBADMSG : 0;
}

static bool parse_box_side(struct tokenizer *t, size_t index, int64_t *side, uint32_t ndim)
{
	return distributed_expect(t, distributed_next_item(t, index) &&
					     parse_sizes(t, side, ndim) == ndim);
}

static int parse_chunk(struct manifest_parser *p, struct whole_tensor *tensor)
{
	const uint32_t ndim = tensor->ndim;
	struct tokenizer *t = &p->t;
	struct tensor_chunk chunk = {};
	int64_t box[2 * RANK_MAX] = {};
	bool empty = false;
	int ret;

	if (!parse_box_side(t, 0, box, ndim) || !parse_box_side(t, 1, box + ndim, ndim) ||
	    !distributed_expect(t, distributed_next_item(t, 2)))
		return check_syntax(t);
	ret = parse_file(p, "tensors", &chunk.file);
	distributed_expect(t, !distributed_next_item(t, 3));
	for (uint32_t d = 0; d < ndim; d++)
		empty |= !box[ndim + d];
	if (ret || empty)
		return ret;

	for (uint32_t d = 0; d < ndim; d++)
		if (box[ndim + d] > tensor->shape[d] - box[d])
			return fail(-EBADMSG, "a chunk reaches outside it, in dimension %u", d);
	ret = vec_reserve(&tensor->chunks, tensor->chunks.count + 1);
	if (ret || !(chunk.offsets = new_array(ndim, 2 * sizeof(*box))))
		return no_memory();
	memcpy(chunk.offsets, box, 2 * sizeof(*box) * ndim);
	chunk.sizes = chunk.offsets + ndim;
	tensor->chunks.at[tensor->chunks.count++] = chunk;
	return 0;
}

static int parse_tensor(struct manifest_parser *p, const char *name, const char *const *values)
{
	int ret = vec_push(&p->a->tensors, (struct whole_tensor){ { name } });
	struct tokenizer *t = &p->t;
	struct whole_tensor *tensor;

	if (ret)
		return ret;
	tensor = &p->a->tensors.at[p->a->tensors.count - 1];
	move_to(t, values[KEY_DTYPE]);
	ret = parse_dtype(t, &tensor->entry.dtype);
	move_to(t, values[KEY_SIZE]);
	if (!ret)
		ret = parse_shape(t, tensor);
	move_to(t, values[KEY_CHUNKS]);
	for (size_t i = 0; !ret && distributed_next_item(t, i); i++)
		ret = parse_chunk(p, tensor);
	return ret;
}

static int parse_item(struct manifest_parser *p, const char *name)
{
	static const char *const keys[] = { "file", "dtype", "size", "chunks", NULL };
	struct value_item value = { name };
	const char *values[NR_ITEM_KEYS], *end;
	int ret;

	distributed_find_keys(&p->t, keys, values);
	end = p->t.at;
	if (values[KEY_FILE] && move_to(&p->t, values[KEY_FILE]))
		ret = parse_file(p, "values", &value.file) ?: vec_push(&p->a->values, value);
	else
		ret = parse_tensor(p, name, values);
	p->t.at = end;
	return ret ?: check_syntax(&p->t);
}

static int parse_items(struct manifest_parser *p)
{
	struct token key;
	size_t length;

	for (size_t i = 0; distributed_next_pair(&p->t, i, &key) &&
			   distributed_expect(&p->t, key.type == TOKEN_STRING);
	     i++) {
		const char *name = tokenizer_decode_in_place(&key, &length);
		int ret = strlen(name) == length ? parse_item(p, name) :
						   fail(-EBADMSG, "its name has a NUL in it");

		if (ret)
			return fail_in(ret, "item \"%.200s\"", name);
	}
	return check_syntax(&p->t);
}

int distributed_parse_manifest(struct assembly *a, char *text)
{
	struct manifest_parser p = { a, { text, .strict = true } };
	uint64_t structure_version = 0, version = 0;
	const char *values[NR_MANIFEST_KEYS];
	struct token token;
	int ret;

	find_manifest_keys(text, &structure_version, values);
	move_to(&p.t, values[KEY_VERSION]);
	distributed_expect(&p.t, tokenizer_take(&p.t, &token) && tokenizer_u64(&token, &version));
	if (!move_to(&p.t, values[KEY_ITEMS]))
		return check_syntax(&p.t);
	ret = distributed_check_version(structure_version, STRUCTURE_VERSION);
	if (!ret)
		ret = distributed_check_version(version, MANIFEST_VERSION);
	if (ret)
		return ret;

	p.files = json_object();
	ret = p.files ? parse_items(&p) : no_memory();
	json_decref(p.files);
	return ret;
}
