// SPDX-License-Identifier: MIT
/* Parses a node. Schema 1.0.1 has flat nodes; later ones nest inputs, outputs and attributes. */
#include "core/error.h"
#include "pool/pool.h"
#include "trace/read.h"

/* A value, with its entries in the parallel arrays of shapes and strides. Those may be NULL. */
struct node_arg {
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

int trace_read_string(struct trace_reader *r, const struct token *token, const char **out)
{
	if (vec_reserve(&r->decoded, token->length))
		return -ENOMEM;
	tokenizer_decode(token, r->decoded.at);
	*out = trace_intern(r->trace, r->decoded.at);
	return *out ? 0 : no_memory();
}

static bool is_array(const struct token *token)
{
	return token && token->type == TOKEN_ARRAY;
}

static bool next_argument(const struct node_arg *list, struct node_arg *item)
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

/* Returns the elements from a view's first to its last, or 0 for an invalid shape or strides. */
static uint64_t view_extent(const struct node_arg *tensor)
{
	const struct token *stride = NULL;
	uint64_t extent = 1, length, step;

	if (!is_array(tensor->strides))
		return 0;
	token_for_each(dim, tensor->shape) {
		stride = token_item(tensor->strides, stride);
		if (!stride || !tokenizer_u64(dim, &length) || !length)
			return 0;
		if (tokenizer_u64(stride, &step))
			extent = add_product(extent, length - 1, step);
		else if (stride->type != TOKEN_INTEGER || *stride->at != '-')
			return 0;
	}
	return token_item(tensor->strides, stride) ? 0 : extent;
}

static int tensor_bytes(struct trace_reader *r, const struct node_arg *tensor,
			const uint64_t *fields, uint64_t *bytes)
{
	uint64_t extent = tensor->strides ? view_extent(tensor) : fields[NUMEL];

	if (!extent)
		return trace_fail_at(r, tensor->value->at,
				     "this tensor's shape and strides are invalid");
	if (!fields[ITEMSIZE])
		return trace_fail_at(r, tensor->value->at, "this tensor's elements have no size");
	r->trace->info.unstrided += !tensor->strides;
	*bytes = add_product(0, add_product(fields[OFFSET], extent, 1), fields[ITEMSIZE]);
	if (*bytes > POOL_MAX_SIZE)
		return trace_fail_at(r, tensor->value->at, "no address space can hold this tensor");
	return 0;
}

static int find_device(struct trace_reader *r, const struct token *token, uint32_t *index)
{
	struct parsed_trace *parsed = r->parsed;
	const char *name;
	int ret = trace_read_string(r, token, &name);

	if (ret)
		return ret;
	for (*index = 0; *index < parsed->devices.count; ++*index)
		if (parsed->devices.at[*index] == name)
			return 0;
	if (*index == TRACE_DEVICES_MAX)
		return trace_fail_at(r, token->at,
				     "the trace has too many devices" LIMIT_IS(TRACE_DEVICES_MAX));
	return vec_push(&parsed->devices, name);
}

static int read_tensor(struct trace_reader *r, const struct node_arg *tensor)
{
	const struct token *items = tensor->value + 1;
	bool valid = is_array(tensor->value) && tensor->value->length == DEVICE + 1 &&
		     items[DEVICE].type == TOKEN_STRING;
	struct tensor_ref ref = {};
	uint64_t fields[DEVICE];
	int ret;

	for (int i = 0; i < DEVICE && valid; i++)
		valid = tokenizer_u64(&items[i], &fields[i]);
	if (!valid)
		return trace_fail_at(r, tensor->value->at,
				     "expected a tensor: [id, storage id, offset, elements, "
				     "element size, \"device\"]");
	if (!is_array(tensor->shape))
		return trace_fail_at(r, tensor->value->at, "this tensor has no shape");
	r->last_id = max_u64(r->last_id, max_u64(fields[TENSOR_ID], fields[STORAGE_ID]));
	r->hidden_input |= !fields[STORAGE_ID] && tensor->shape->length;
	if (!fields[STORAGE_ID] || token_is(&items[DEVICE], "meta"))
		return 0;

	if (r->parsed->refs.count == TRACE_REFS_MAX)
		return trace_fail_at(r, tensor->value->at,
				     "the trace has too many tensors" LIMIT_IS(TRACE_REFS_MAX));
	ref.id = fields[STORAGE_ID];
	ref.byte = r->in.position.byte + (items[STORAGE_ID].at - r->in.at);
	ref.digits = items[STORAGE_ID].length;
	ret = fields[NUMEL] ? tensor_bytes(r, tensor, fields, &ref.bytes) : 0;
	if (!ret)
		ret = find_device(r, &items[DEVICE], &ref.device);
	return ret ? ret : vec_push(&r->parsed->refs, ref);
}

/* A tuple can look exactly like a tensor, but its shape is a list of shapes. */
static int read_list(struct trace_reader *r, const struct node_arg *list)
{
	struct node_arg item = {};
	int ret = 0;

	while (!ret && next_argument(list, &item)) {
		if (is_array(token_item(item.shape, NULL)))
			ret = read_list(r, &item);
		else if (token_item(item.value, NULL))
			ret = read_tensor(r, &item);
	}
	return ret;
}

static int read_arguments(struct trace_reader *r, const struct node_arg *all,
			  const struct token *types)
{
	const struct token *type = NULL;
	struct node_arg item = {};
	int ret = 0;

	while (!ret && next_argument(all, &item)) {
		const char *tensor_type;

		type = token_item(types, type);
		if (!type || type->type != TOKEN_STRING)
			return trace_fail_at(r, item.value->at, "this value has no type");
		tensor_type = memmem(type->at, type->length, "Tensor(", strlen("Tensor("));
		if (tensor_type == type->at + 1)
			ret = read_tensor(r, &item);
		else if (tensor_type && !is_array(item.value))
			ret = trace_fail_at(r, item.value->at, "expected a list");
		else if (tensor_type)
			ret = read_list(r, &item);
	}
	return ret;
}

static int read_side(struct trace_reader *r, const struct token *node, bool out, uint32_t *count,
		     uint64_t *last_id)
{
	const struct token *side = tokenizer_member(node, out ? "outputs" : "inputs"), *types;
	const size_t before = r->parsed->refs.count;
	struct node_arg all = { side };
	int ret;

	if (is_array(side)) {
		all.shape = tokenizer_member(node, out ? "output_shapes" : "input_shapes");
		types = tokenizer_member(node, out ? "output_types" : "input_types");
	} else {
		all.value = tokenizer_member(side, "values");
		all.shape = tokenizer_member(side, "shapes");
		all.strides = tokenizer_member(side, "strides");
		types = tokenizer_member(side, "types");
	}
	if (!is_array(all.value) || !is_array(all.shape) || !is_array(types))
		return trace_fail_at(
			r, (side ? side : node)->at,
			"a node needs \"inputs\" and \"outputs\", with values, shapes and types");
	r->last_id = 0;
	ret = read_arguments(r, &all, types);
	*last_id = r->last_id;
	r->parsed->last_id = max_u64(r->parsed->last_id, r->last_id);
	*count = r->parsed->refs.count - before;
	return ret;
}

/* Whether an operator such as aten::_values returns an existing storage that no input shows. */
static bool returns_hidden_storage(const struct trace_reader *r, const struct token *schema)
{
	static const char view[] = "-> Tensor(a)\"";

	return r->hidden_input && memmem(schema->at, schema->length, view, strlen(view));
}

static int read_attributes(struct trace_reader *r, const struct token *node, struct trace_node *out)
{
	const struct token *attrs = tokenizer_member(node, "attrs");
	const struct token *schema = tokenizer_member(node, "op_schema");
	const struct token *rf_id = tokenizer_member(node, "rf_id"),
			   *tid = tokenizer_member(node, "tid");
	uint64_t number;

	token_for_each(attr, attrs) {
		const struct token *name = tokenizer_member(attr, "name");

		if (token_is(name, "op_schema"))
			schema = tokenizer_member(attr, "value");
		else if (token_is(name, "rf_id"))
			rf_id = tokenizer_member(attr, "value");
		else if (token_is(name, "tid"))
			tid = tokenizer_member(attr, "value");
	}
	out->rf_id = tokenizer_u64(rf_id, &number) ? number : 0;
	out->thread = tokenizer_u64(tid, &number) ? number : 0;

	if (!schema || schema->type != TOKEN_STRING)
		return trace_fail_at(r, node->at,
				     "this node has no \"op_schema\", not even an empty one");
	/* A program may give a node any name, but PyTorch writes no schema like the recorder's. */
	if (token_is(schema, "gmm::alloc(...) -> ..."))
		out->kind = NODE_ALLOC;
	else if (token_is(schema, "gmm::adopt(...) -> ..."))
		out->kind = NODE_ADOPT;
	else if (token_is(schema, "gmm::free(...) -> ..."))
		out->kind = NODE_FREE;
	else
		out->kind = token_is(schema, "") || returns_hidden_storage(r, schema) ?
				    NODE_OTHER :
				    NODE_OPERATOR;
	return 0;
}

/* The observer leaves the parent 0 if it cannot describe an input, such as a CSR tensor. */
static int attach_to_root(struct trace_reader *r, struct trace_node *node,
			  const struct token *parent)
{
	const uint64_t byte = r->in.position.byte + (parent->at - r->in.at);

	node->parent_id = ROOT_ID;
	return vec_push(&r->trace->edits,
			(struct trace_edit){ byte, parent->length, .id = ROOT_ID });
}

int trace_read_node(struct trace_reader *r)
{
	const struct token *token = r->scan.tokens.at, *name = tokenizer_member(token, "name");
	const struct token *parent =
		tokenizer_member(token, "ctrl_deps") ?: tokenizer_member(token, "parent");
	struct trace_node node = { .position = r->in.position,
				   .refs = r->parsed->refs.count,
				   .length = r->scan.at - r->in.at,
				   .bad_separator = r->bad_separator };
	int ret;

	if (r->parsed->nodes.count == TRACE_NODES_MAX)
		return trace_fail_at(r, token->at,
				     "the trace has too many nodes" LIMIT_IS(TRACE_NODES_MAX));
	if (!tokenizer_u64(tokenizer_member(token, "id"), &node.id))
		return trace_fail_at(r, token->at,
				     "expected a node, with a whole number as its \"id\"");
	if (!name || (name->type != TOKEN_STRING && name->type != TOKEN_RAW))
		return trace_fail_at(r, token->at, "this node has no \"name\"");
	if (!tokenizer_u64(parent, &node.parent_id))
		return trace_fail_at(r, token->at, "this node has no \"ctrl_deps\" or \"parent\"");
	if (node.parent_id > node.id)
		return trace_fail_at(r, token->at, "this node starts before its parent");
	r->parsed->last_id = max_u64(r->parsed->last_id, node.id);

	r->hidden_input = false;
	ret = trace_read_string(r, name, &node.name);
	if (!ret && r->by_observer && !node.parent_id && node.id > ROOT_ID)
		ret = attach_to_root(r, &node, parent);
	if (!ret)
		ret = read_side(r, token, false, &node.inputs, &node.last_input_id);
	if (!ret)
		ret = read_attributes(r, token, &node);
	if (!ret)
		ret = read_side(r, token, true, &node.outputs, &node.last_output_id);
	return ret ? ret : vec_push(&r->parsed->nodes, node);
}
