// SPDX-License-Identifier: MIT
/* Schema 1.0.1 has flat nodes. Later ones nest the sides and the attributes. */
#include "core/error.h"
#include "pool/pool.h"
#include "trace/read.h"

/* A value with its entries in the arrays that run beside it. Those may be NULL. */
struct argument {
	const struct token *value, *shape, *strides;
};

enum {
	TENSOR_ID,
	STORAGE_ID,
	OFFSET,
	NUMEL,
	ITEMSIZE,
	DEVICE,
};

int read_string(struct trace_reader *r, const struct token *token, const char **out)
{
	if (vec_reserve(&r->decoded, token->length))
		return -ENOMEM;
	token_decode(token, r->decoded.at);
	*out = trace_keep(r->trace, r->decoded.at);
	return *out ? 0 : no_memory();
}

static bool is_array(const struct token *token)
{
	return token && token->type == TOKEN_ARRAY;
}

static bool next_argument(const struct argument *list, struct argument *item)
{
	bool first = !item->value;

	item->value = token_item(list->value, item->value);
	item->shape = first || item->shape ? token_item(list->shape, item->shape) : NULL;
	item->strides = first || item->strides ? token_item(list->strides, item->strides) : NULL;
	return item->value;
}

static uint64_t add_product(uint64_t sum, uint64_t a, uint64_t b)
{
	return __builtin_mul_overflow(a, b, &a) || __builtin_add_overflow(sum, a, &sum) ?
		       UINT64_MAX :
		       sum;
}

/* The elements from a view's first to its furthest. 0 if shape and strides make no sense. */
static uint64_t reach_of(const struct argument *tensor)
{
	const struct token *stride = NULL;
	uint64_t reach = 1, length, step;

	if (!is_array(tensor->strides))
		return 0;
	token_for_each(dim, tensor->shape) {
		stride = token_item(tensor->strides, stride);
		if (!stride || !token_u64(dim, &length) || !length)
			return 0;
		if (token_u64(stride, &step))
			reach = add_product(reach, length - 1, step);
		else if (stride->type != TOKEN_INTEGER || *stride->at != '-')
			return 0;
	}
	return token_item(tensor->strides, stride) ? 0 : reach;
}

static int measure(struct trace_reader *r, const struct argument *tensor, const uint64_t *fields,
		   uint64_t *bytes)
{
	uint64_t reach = tensor->strides ? reach_of(tensor) : fields[NUMEL];

	if (!reach)
		return read_fail(r, tensor->value->at,
				 "this tensor's shape and strides do not fit it");
	if (!fields[ITEMSIZE])
		return read_fail(r, tensor->value->at, "this tensor's elements have no size");
	r->trace->info.unstrided += !tensor->strides;
	*bytes = add_product(0, add_product(fields[OFFSET], reach, 1), fields[ITEMSIZE]);
	if (*bytes > POOL_MAX_SIZE)
		return read_fail(r, tensor->value->at, "no address space can hold this tensor");
	return 0;
}

static int find_device(struct trace_reader *r, const struct token *token, uint32_t *index)
{
	struct outline *outline = r->outline;
	const char *name;
	int ret = read_string(r, token, &name);

	if (ret)
		return ret;
	for (*index = 0; *index < outline->devices.count; ++*index)
		if (outline->devices.at[*index] == name)
			return 0;
	if (*index == TRACE_DEVICES_MAX)
		return read_fail(r, token->at,
				 "the trace has too many devices" LIMIT_IS(TRACE_DEVICES_MAX));
	return vec_push(&outline->devices, name);
}

static int read_tensor(struct trace_reader *r, const struct argument *tensor)
{
	const struct token *items = tensor->value + 1;
	bool sound = is_array(tensor->value) && tensor->value->length == DEVICE + 1 &&
		     items[DEVICE].type == TOKEN_STRING;
	struct mention mention = {};
	uint64_t fields[DEVICE];
	int ret;

	for (int i = 0; i < DEVICE && sound; i++)
		sound = token_u64(&items[i], &fields[i]);
	if (!sound)
		return read_fail(r, tensor->value->at,
				 "expected a tensor: [id, storage id, offset, elements, "
				 "element size, \"device\"]");
	if (!is_array(tensor->shape))
		return read_fail(r, tensor->value->at, "this tensor has no shape");
	r->last_id = max_u64(r->last_id, max_u64(fields[TENSOR_ID], fields[STORAGE_ID]));
	r->given_opaque |= !fields[STORAGE_ID] && tensor->shape->length;
	if (!fields[STORAGE_ID] || token_is(&items[DEVICE], "meta"))
		return 0;

	if (r->outline->mentions.count == TRACE_MENTIONS_MAX)
		return read_fail(r, tensor->value->at,
				 "the trace has too many tensors" LIMIT_IS(TRACE_MENTIONS_MAX));
	mention.id = fields[STORAGE_ID];
	mention.byte = r->text.position.byte + (items[STORAGE_ID].at - r->text.at);
	mention.digits = items[STORAGE_ID].length;
	ret = fields[NUMEL] ? measure(r, tensor, fields, &mention.bytes) : 0;
	if (!ret)
		ret = find_device(r, &items[DEVICE], &mention.device);
	return ret ? ret : vec_push(&r->outline->mentions, mention);
}

/* A tuple can look just like a tensor, but its shape is a list of shapes. */
static int read_list(struct trace_reader *r, const struct argument *list)
{
	struct argument item = {};
	int ret = 0;

	while (!ret && next_argument(list, &item)) {
		if (is_array(token_item(item.shape, NULL)))
			ret = read_list(r, &item);
		else if (token_item(item.value, NULL))
			ret = read_tensor(r, &item);
	}
	return ret;
}

static int read_arguments(struct trace_reader *r, const struct argument *all,
			  const struct token *types)
{
	const struct token *type = NULL;
	struct argument item = {};
	int ret = 0;

	while (!ret && next_argument(all, &item)) {
		const char *word;

		type = token_item(types, type);
		if (!type || type->type != TOKEN_STRING)
			return read_fail(r, item.value->at, "this value has no type");
		word = memmem(type->at, type->length, "Tensor(", strlen("Tensor("));
		if (word == type->at + 1)
			ret = read_tensor(r, &item);
		else if (word && !is_array(item.value))
			ret = read_fail(r, item.value->at, "expected a list");
		else if (word)
			ret = read_list(r, &item);
	}
	return ret;
}

static int read_side(struct trace_reader *r, const struct token *node, bool out, uint32_t *count,
		     uint64_t *last_id)
{
	const struct token *side = token_member(node, out ? "outputs" : "inputs"), *types;
	const size_t before = r->outline->mentions.count;
	struct argument all = { side };
	int ret;

	if (is_array(side)) {
		all.shape = token_member(node, out ? "output_shapes" : "input_shapes");
		types = token_member(node, out ? "output_types" : "input_types");
	} else {
		all.value = token_member(side, "values");
		all.shape = token_member(side, "shapes");
		all.strides = token_member(side, "strides");
		types = token_member(side, "types");
	}
	if (!is_array(all.value) || !is_array(all.shape) || !is_array(types))
		return read_fail(
			r, (side ? side : node)->at,
			"a node needs \"inputs\" and \"outputs\", with values, shapes and types");
	r->last_id = 0;
	ret = read_arguments(r, &all, types);
	*last_id = r->last_id;
	r->outline->last_id = max_u64(r->outline->last_id, r->last_id);
	*count = r->outline->mentions.count - before;
	return ret;
}

/* Such as aten::_values: the storage is old, though no input shows it. */
static bool views_opaque(const struct trace_reader *r, const struct token *schema)
{
	static const char view[] = "-> Tensor(a)\"";

	return r->given_opaque && memmem(schema->at, schema->length, view, strlen(view));
}

static int read_attributes(struct trace_reader *r, const struct token *node, struct trace_node *out)
{
	const struct token *attrs = token_member(node, "attrs");
	const struct token *schema = token_member(node, "op_schema");
	const struct token *rf_id = token_member(node, "rf_id"), *tid = token_member(node, "tid");
	uint64_t number;

	token_for_each(attr, attrs) {
		const struct token *name = token_member(attr, "name");

		if (token_is(name, "op_schema"))
			schema = token_member(attr, "value");
		else if (token_is(name, "rf_id"))
			rf_id = token_member(attr, "value");
		else if (token_is(name, "tid"))
			tid = token_member(attr, "value");
	}
	out->rf_id = token_u64(rf_id, &number) ? number : 0;
	out->thread = token_u64(tid, &number) ? number : 0;

	if (!schema || schema->type != TOKEN_STRING)
		return read_fail(r, node->at,
				 "this node has no \"op_schema\", not even an empty one");
	/* A program may give a node any name, but PyTorch writes no schema like the recorder's. */
	if (token_is(schema, "gmm::alloc(...) -> ..."))
		out->kind = NODE_ALLOC;
	else if (token_is(schema, "gmm::adopt(...) -> ..."))
		out->kind = NODE_ADOPT;
	else if (token_is(schema, "gmm::free(...) -> ..."))
		out->kind = NODE_FREE;
	else
		out->kind = token_is(schema, "") || views_opaque(r, schema) ? NODE_OTHER :
									      NODE_OPERATOR;
	r->trace->info.recorded |= out->kind >= NODE_ALLOC;
	return 0;
}

/* The observer leaves the parent 0 if it cannot describe an input, such as a CSR tensor. */
static int attach_to_root(struct trace_reader *r, struct trace_node *node,
			  const struct token *parent)
{
	const uint64_t byte = r->text.position.byte + (parent->at - r->text.at);

	node->parent_id = ROOT_ID;
	return vec_push(&r->trace->edits, (struct edit){ byte, parent->length, .id = ROOT_ID });
}

int read_node(struct trace_reader *r)
{
	const struct token *token = r->scan.tokens.at, *name = token_member(token, "name");
	const struct token *parent =
		token_member(token, "ctrl_deps") ?: token_member(token, "parent");
	struct trace_node node = { .position = r->text.position,
				   .mentions = r->outline->mentions.count,
				   .length = r->scan.at - r->text.at,
				   .bad_separator = r->bad_separator };
	int ret;

	if (r->outline->nodes.count == TRACE_NODES_MAX)
		return read_fail(r, token->at,
				 "the trace has too many nodes" LIMIT_IS(TRACE_NODES_MAX));
	if (!token_u64(token_member(token, "id"), &node.id))
		return read_fail(r, token->at,
				 "expected a node, with a whole number as its \"id\"");
	if (!name || (name->type != TOKEN_STRING && name->type != TOKEN_RAW))
		return read_fail(r, token->at, "this node has no \"name\"");
	if (!token_u64(parent, &node.parent_id))
		return read_fail(r, token->at, "this node has no \"ctrl_deps\" or \"parent\"");
	if (node.parent_id > node.id)
		return read_fail(r, token->at, "this node starts before its parent");
	r->outline->last_id = max_u64(r->outline->last_id, node.id);

	r->given_opaque = false;
	ret = read_string(r, name, &node.name);
	if (!ret && r->by_observer && !node.parent_id && node.id > ROOT_ID)
		ret = attach_to_root(r, &node, parent);
	if (!ret)
		ret = read_side(r, token, false, &node.inputs, &node.last_input_id);
	if (!ret)
		ret = read_attributes(r, token, &node);
	if (!ret)
		ret = read_side(r, token, true, &node.outputs, &node.last_output_id);
	return ret ? ret : vec_push(&r->outline->nodes, node);
}
