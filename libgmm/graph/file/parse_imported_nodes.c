// SPDX-License-Identifier: MIT
/* Parses the steps and nodes of an imported graph into a struct foreign. */
#include <inttypes.h>
#include <string.h>

#include "graph/file/parse_fields.h"

/* More than the driver has. Each node gets a copy of its step's. */
#define MAX_ATTRIBUTES 32

struct step_parser {
	const struct graph_file *file;
	struct parsed_graph *parsed;
	/* A step has no args. Its edges are those with data, and @from is their index in a node. */
	struct foreign steps;
	struct blob_data args;
	size_t args_used;
};

int graph_parse_check_range(const struct graph_file *file, uint64_t address, uint64_t size)
{
	const struct span *storage =
		span_find(file->arena.storage_tree, NULL, address, address + 1);

	if (storage && size <= storage->end - address)
		return 0;
	return fail(-EBADMSG, "the memory at %#" PRIx64 " is not within one storage of the arena",
		    address);
}

/* Parses a number and up to @size bytes. @bytes must be zeroed. */
static int parse_tagged(json_t *json, uint32_t *tag, unsigned char *bytes, size_t size)
{
	json_int_t number;
	const char *hex;
	int ret = unpack(json, "[Is!]", &number, &hex);

	if (ret)
		return ret;
	*tag = min_u64(number, UINT32_MAX);
	return graph_parse_hex(hex, bytes, min_u64(strlen(hex) / 2, size), "value");
}

static int parse_attribute(attribute_vec *attributes, json_t *json)
{
	struct foreign_attribute attribute = {};
	int ret = parse_tagged(json, &attribute.id, attribute.value, sizeof(attribute.value));

	return ret ? ret : vec_push(attributes, attribute);
}

int graph_parse_attributes(json_t *json, attribute_vec *attributes)
{
	if (json_array_size(json_object_get(json, "attributes")) > MAX_ATTRIBUTES)
		return fail(-EBADMSG, "its attributes are not a list of at most %d",
			    MAX_ATTRIBUTES);
	return parse_each(attributes, json, "attributes", "attribute", parse_attribute);
}

static int check_args(const struct foreign_function *f, const struct foreign_node *node)
{
	if (node->args_size > FOREIGN_ARGS_MAX)
		return fail(-EBADMSG, "its args have more than %d bytes", FOREIGN_ARGS_MAX);
	for (size_t i = 0; i < f->params.count && !node->packed; i++)
		if (f->params.at[i].offset + f->params.at[i].size > node->args_size)
			return fail(-EBADMSG, "its args are shorter than its kernel's parameters");
	return 0;
}

static int parse_launch(const struct step_parser *s, json_t *json, struct foreign_node *node)
{
	json_int_t kernel, args_size, grid[3], block[3], shared, all_bits;
	int packed;
	int ret = unpack(json, "{s:I, s:[III!], s:[III!], s:I, s:b, s:I}", "kernel", &kernel,
			 "grid", grid, grid + 1, grid + 2, "block", block, block + 1, block + 2,
			 "shared", &shared, "packed", &packed, "args_size", &args_size);

	if (!ret)
		ret = graph_parse_index(kernel, s->file->kernels.count, "kernel");
	if (ret)
		return ret;
	node->shared = all_bits = shared;
	for (size_t i = 0; i < ARRAY_SIZE(grid); i++) {
		node->grid[i] = grid[i];
		node->block[i] = block[i];
		all_bits |= grid[i] | block[i];
	}
	if ((uint64_t)all_bits > UINT32_MAX)
		return fail(-EBADMSG, "its grid, block or shared memory is negative or too large");
	node->function = kernel;
	node->packed = packed;
	node->args_size = args_size;
	ret = check_args(&s->file->kernels.at[kernel]->function, node);
	return ret ? ret : graph_parse_attributes(json, &node->attributes);
}

/* Turns an offset in a binding into an address in its slot. */
static int locate_on_host(const struct parsed_graph *parsed, json_int_t index, uint64_t extent,
			  uint64_t *addr)
{
	const struct binding *binding;
	int ret = graph_parse_index(index, parsed->graph->count, "binding");

	if (ret)
		return ret;
	binding = &parsed->graph->bindings[index];
	if (binding->place != GMM_HOST)
		return fail(-EBADMSG, "binding \"%s\" is not in host memory", binding->name);
	if (*addr >= binding->extent || extent > binding->extent - *addr)
		return fail(-EBADMSG, "it is outside binding \"%s\"", binding->name);
	*addr += parsed->slots[index].start;
	return 0;
}

static int parse_operand(const struct step_parser *s, json_t *json, struct foreign_node *node,
			 size_t which)
{
	struct foreign_operand *operand = &node->operands[which];
	const bool on_host = json_object_get(json, "binding");
	json_int_t at, pitch, rows, binding = 0;
	uint64_t addr, extent;
	ssize_t slot;
	int ret = unpack(json, "{s:I, s:I, s:I, s?I}", "at", &at, "pitch", &pitch, "rows", &rows,
			 "binding", &binding);

	if (ret)
		return ret;
	addr = at;
	operand->pitch = pitch;
	operand->rows = rows;
	extent = foreign_extent(node, operand);
	ret = on_host ? locate_on_host(s->parsed, binding, extent, &addr) :
			graph_parse_check_range(s->file, addr, 0);
	foreign_operand_place(operand, addr, on_host);
	slot = parsed_slot_at(s->parsed, addr);
	if (ret || which || slot < 0 || extent > s->parsed->slots[slot].end - addr)
		return ret;
	return graph_check_writable(&s->parsed->graph->bindings[slot]);
}

static int parse_transfer(const struct step_parser *s, json_t *json, struct foreign_node *node)
{
	json_int_t extent[3], bytes = 1, value = 0, element_size = 0;
	json_t *operands[2] = {};
	int ret = unpack(json, "{s:[III!], s:o, s?o, s?I, s?I}", "extent", extent, extent + 1,
			 extent + 2, "dst", operands, "src", operands + 1, "value", &value,
			 "element_size", &element_size);

	if (ret)
		return ret;
	for (size_t i = 0; i < ARRAY_SIZE(extent); i++)
		if (extent[i] < 0 || __builtin_mul_overflow(bytes, extent[i], &bytes))
			return fail(-EBADMSG, "its extent is negative or too large");
	if (node->kind == FOREIGN_MEMSET && element_size != 1 && element_size != 2 &&
	    element_size != 4)
		return fail(-EBADMSG, "its element size is not 1, 2 or 4 bytes");
	node->width = extent[0];
	node->height = extent[1];
	node->depth = extent[2];
	node->value = value;
	node->element_size = element_size;
	for (size_t i = 0; i < foreign_nr_operands(node); i++) {
		ret = parse_operand(s, operands[i], node, i);
		if (ret)
			return fail_in(ret, "its %s", i ? "source" : "destination");
	}
	if (foreign_copies_onto_itself(node))
		return fail(-EBADMSG, "its source and its destination overlap");
	return 0;
}

static int parse_edge_data(struct foreign_node *step, json_t *json)
{
	struct foreign_edge edge = {};
	uint32_t index = 0;
	int ret = parse_tagged(json, &index, edge.data, sizeof(edge.data));

	edge.from = index;
	return ret ? ret : vec_push(&step->after, edge);
}

static int parse_step(struct step_parser *s, json_t *json)
{
	struct foreign_node *step;
	const char *op;
	int ret = unpack(json, "{s:s}", "op", &op);

	if (!ret)
		ret = vec_push(&s->steps.nodes, (struct foreign_node){});
	if (ret)
		return ret;
	step = &s->steps.nodes.at[s->steps.nodes.count - 1];
	for (; strcmp(op, foreign_op_name(step->kind)) != 0; step->kind++)
		if (step->kind == FOREIGN_MEMSET)
			return fail(-EBADMSG, "operation \"%.40s\" is unknown", op);
	ret = parse_each(step, json, "edge_data", "edge data", parse_edge_data);
	if (ret || step->kind == FOREIGN_EMPTY)
		return ret;
	return step->kind == FOREIGN_KERNEL ? parse_launch(s, json, step) :
					      parse_transfer(s, json, step);
}

static int parse_edges(const json_t *after, size_t index, const struct foreign_node *step,
		       struct foreign_node *node)
{
	size_t *from = NULL, count = 0;
	int ret = graph_parse_edges(after, index, &from, &count);

	for (size_t i = 0; i < count && !ret; i++)
		ret = vec_push(&node->after, (struct foreign_edge){ from[i] });
	free(from);
	if (!ret && step->after.count)
		ret = graph_parse_index(step->after.count - 1, count, "edge");

	for (size_t i = 0; !ret && i < step->after.count; i++) {
		const struct foreign_edge *edge = &step->after.at[i];

		ret = graph_parse_index(edge->from, count, "edge");
		if (!ret)
			memcpy(node->after.at[edge->from].data, edge->data, sizeof(edge->data));
	}
	return ret;
}

static int take_args(struct step_parser *s, struct foreign_node *node)
{
	if (node->args_size > s->args.size - s->args_used)
		return fail(-EBADMSG, "the graph's args end before its own do");
	node->args = new_array(node->args_size, 1);
	if (!node->args)
		return no_memory();
	if (node->args_size)
		memcpy(node->args, s->args.bytes + s->args_used, node->args_size);
	s->args_used += node->args_size;
	return 0;
}

static int parse_node(struct step_parser *s, json_t *json)
{
	struct foreign *foreign = &s->parsed->foreign;
	size_t index = foreign->nodes.count;
	const struct foreign_node *step;
	struct foreign_node *node;
	json_int_t which;
	int ret = unpack(json, "[I]", &which);

	if (!ret)
		ret = graph_parse_index(which, s->steps.nodes.count, "step");
	if (ret)
		return ret;
	step = &s->steps.nodes.at[which];
	ret = vec_push(&foreign->nodes, *step);
	if (ret)
		return ret;
	node = &foreign->nodes.at[index];
	node->after = (typeof(node->after)){};
	node->attributes = (attribute_vec){};
	json_array_remove(json, 0);
	ret = vec_append(&node->attributes, &step->attributes) ?:
								 parse_edges(json, index, step, node);
	return ret || node->kind != FOREIGN_KERNEL ? ret : take_args(s, node);
}

int graph_parse_imported_nodes(const struct graph_parser *p, json_t *json)
{
	const char *args = blob_name(ARGS_NAME, p->parsed->index);
	struct step_parser s = { p->file, p->parsed };
	int ret = 0;

	if (checkpoint_entry(p->file->checkpoint, args))
		ret = graph_file_read_blob(p->file, args, &s.args);
	if (!ret)
		ret = parse_each(&s, json, "steps", "step", parse_step);
	if (!ret)
		ret = parse_each(&s, json, "nodes", "node", parse_node);
	if (!ret && s.args_used < s.args.size)
		ret = fail(-EBADMSG, "it has more args than its nodes take");
	foreign_release(NULL, &s.steps);
	free(s.args.bytes);
	return ret;
}
