// SPDX-License-Identifier: MIT
/* Reads a file's steps and nodes into a struct foreign, and loads the functions that they use. */
#include <inttypes.h>
#include <string.h>

#include "graph/file/import_format.h"
#include "tensor/tensor.h"

/* More than the driver has. Each node gets a copy of its step's. */
#define MAX_ATTRIBUTES 32

struct decoder {
	struct loader *loader;
	const struct gmm_list *slots;
	struct foreign *foreign;
	size_t *functions; /* for each of the file's kernels, its index here plus 1 */
	/* A step has no args, and its edges are the unusual ones, with their index in @from. */
	struct foreign steps;
	struct contents args;
	size_t args_used;
};

/* @bytes are zeroes. */
static int read_tagged(json_t *json, uint32_t *tag, unsigned char *bytes, size_t size)
{
	const char *hex;
	int number, ret = unpack(json, "[is!]", &number, &hex);

	if (ret)
		return ret;
	*tag = number;
	return decode_hex(hex, bytes, min_u64(strlen(hex) / 2, size));
}

static int read_attributes(json_t *array, attribute_vec *attributes)
{
	int ret = 0;

	if (!json_is_array(array) || json_array_size(array) > MAX_ATTRIBUTES)
		return fail(-EBADMSG, "its attributes are not a list of at most %d",
			    MAX_ATTRIBUTES);
	for (size_t i = 0; i < json_array_size(array) && !ret; i++) {
		struct foreign_attribute attribute = {};

		ret = read_tagged(json_array_get(array, i), &attribute.id, attribute.value,
				  sizeof(attribute.value));
		if (!ret)
			ret = vec_push(attributes, attribute);
	}
	return ret;
}

static int read_params(json_t *array, struct foreign_function *f)
{
	int ret = 0;

	for (size_t i = 0; i < json_array_size(array) && !ret; i++) {
		int offset, size;

		ret = unpack(json_array_get(array, i), "{s:i, s:i}", "offset", &offset, "size",
			     &size);
		if (!ret)
			ret = vec_push(&f->params, (struct foreign_param){ offset, size });
	}
	return ret;
}

static int read_function(struct loader *l, json_t *json, struct foreign_function *f)
{
	struct device *device = l->gmm->device;
	json_t *params, *attributes;
	struct image *image;
	const char *name;
	json_int_t index;
	int ret = unpack(json, "{s:s, s:I, s:o, s:o}", "name", &name, "image", &index, "params",
			 &params, "attributes", &attributes);

	if (ret)
		return fail_in(ret, "its kernel");
	f->name = strdup(name);
	ret = f->name ? read_params(params, f) : no_memory();
	if (!ret)
		ret = read_attributes(attributes, &f->attributes) ?:
								    loader_module(l, index, &image);
	if (!ret) {
		f->image = (struct foreign_image){ image->bytes, image->size };
		ret = device->graphs->restore_function(device, image->module, f);
	}
	return ret ? fail_in(ret, "kernel \"%.450s\"", name) : 0;
}

static int find_function(const struct decoder *d, uint64_t kernel, size_t *out)
{
	struct foreign *foreign = d->foreign;
	json_t *json = json_array_get(d->loader->kernel_defs, kernel);
	int ret;

	if (!json)
		return fail(-EBADMSG, "there is no kernel %" PRId64, (int64_t)kernel);
	if (d->functions[kernel]) {
		*out = d->functions[kernel] - 1;
		return 0;
	}
	*out = foreign->functions.count;
	d->functions[kernel] = *out + 1;
	ret = vec_push(&foreign->functions, (struct foreign_function){});
	return ret ? ret : read_function(d->loader, json, &foreign->functions.at[*out]);
}

static int check_args(const struct foreign_function *f, const struct foreign_node *node)
{
	if (node->args_size > FOREIGN_ARGS_MAX)
		return fail(-EBADMSG, "its args have more than %d bytes", FOREIGN_ARGS_MAX);
	for (size_t i = 0; i < f->params.count && !node->packed; i++)
		if (f->params.at[i].offset + f->params.at[i].size > node->args_size)
			return fail(-EBADMSG, "its args are fewer than its kernel takes");
	return 0;
}

static int read_kernel(const struct decoder *d, json_t *json, struct foreign_node *node)
{
	int *grid = (int *)node->grid, *block = (int *)node->block, packed;
	json_t *attributes;
	json_int_t kernel, args_size;
	int ret = unpack(json, "{s:I, s:[iii!], s:[iii!], s:i, s:b, s:I, s:o}", "kernel", &kernel,
			 "grid", grid, grid + 1, grid + 2, "block", block, block + 1, block + 2,
			 "shared", (int *)&node->shared, "packed", &packed, "args_size", &args_size,
			 "attributes", &attributes);

	if (!ret)
		ret = find_function(d, kernel, &node->function);
	if (ret)
		return ret;
	node->packed = packed;
	node->args_size = args_size;
	return check_args(&d->foreign->functions.at[node->function], node) ?:
		       read_attributes(attributes, &node->attributes);
}

/* Turns an offset in a binding into an address in its new slot. */
static int relocate(const struct decoder *d, uint64_t binding, uint64_t bytes, uint64_t *at)
{
	const struct gmm_tensor *slot =
		binding < d->slots->count ? &d->slots->tensors[binding] : NULL;
	uint64_t extent;
	void *addr;

	if (!slot || tensor_extent(slot, &extent) || *at > extent || bytes > extent - *at ||
	    gmm_address(d->loader->gmm, slot->id, &addr))
		return fail(-EBADMSG, "an operand lies outside its binding");
	*at += (uintptr_t)addr + slot->offset;
	return 0;
}

static int read_operand(const struct decoder *d, json_t *json, struct foreign_node *node,
			struct foreign_operand *operand)
{
	json_int_t at, pitch, rows, binding = -1;
	uint64_t addr;
	int ret = unpack(json, "{s:I, s:I, s:I, s?I}", "at", &at, "pitch", &pitch, "rows", &rows,
			 "binding", &binding);

	if (ret)
		return ret;
	addr = at;
	operand->pitch = pitch;
	operand->rows = rows;
	if (binding >= 0)
		ret = relocate(d, binding, foreign_extent(node, operand), &addr);
	else if (!arena_has(d->loader->arena, addr))
		ret = fail(-EBADMSG, "an operand lies outside the arena");
	foreign_operand_place(operand, addr, binding >= 0);
	return ret;
}

static int read_transfer(const struct decoder *d, json_t *json, struct foreign_node *node)
{
	json_int_t extent[3], value = 0, element_size = 0;
	json_t *operands[2] = {};
	int ret = unpack(json, "{s:[III!], s:o, s?o, s?I, s?I}", "extent", extent, extent + 1,
			 extent + 2, "dst", operands, "src", operands + 1, "value", &value,
			 "element_size", &element_size);

	if (ret)
		return ret;
	if (node->kind == FOREIGN_MEMSET && element_size != 1 && element_size != 2 &&
	    element_size != 4)
		return fail(-EBADMSG, "its elements have neither 1, 2 nor 4 bytes");
	node->width = extent[0];
	node->height = extent[1];
	node->depth = extent[2];
	node->value = value;
	node->element_size = element_size;
	for (size_t i = 0; i < foreign_nr_operands(node) && !ret; i++)
		ret = read_operand(d, operands[i], node, &node->operands[i]);
	if (!ret && foreign_copies_onto_itself(node))
		return fail(-EBADMSG, "its source and its destination overlap");
	return ret;
}

static int read_edge_data(json_t *array, struct foreign_node *step)
{
	int ret = json_is_array(array) ? 0 : fail(-EBADMSG, "its edge data is not a list");

	for (size_t i = 0; !ret && i < json_array_size(array); i++) {
		struct foreign_edge edge = {};
		uint32_t index = 0;

		ret = read_tagged(json_array_get(array, i), &index, edge.data, sizeof(edge.data));
		edge.from = index;
		if (!ret)
			ret = vec_push(&step->after, edge);
	}
	return ret;
}

static int read_step(struct decoder *d, json_t *json)
{
	struct foreign_node *step;
	json_t *edge_data;
	const char *op;
	int ret = unpack(json, "{s:s, s:o}", "op", &op, "edge_data", &edge_data) ?:
			  vec_push(&d->steps.nodes, (struct foreign_node){});

	if (ret)
		return ret;
	step = &d->steps.nodes.at[d->steps.nodes.count - 1];
	for (; strcmp(op, foreign_op_name(step->kind)) != 0; step->kind++)
		if (step->kind == FOREIGN_MEMSET)
			return fail(-EBADMSG, "operation \"%.40s\" is unknown", op);
	ret = read_edge_data(edge_data, step);
	if (ret || step->kind == FOREIGN_EMPTY)
		return ret;
	return step->kind == FOREIGN_KERNEL ? read_kernel(d, json, step) :
					      read_transfer(d, json, step);
}

static int read_edges(const json_t *after, size_t index, const struct foreign_node *step,
		      struct foreign_node *node)
{
	size_t *from = NULL, count = 0;
	int ret = decode_edges(after, index, &from, &count);

	for (size_t i = 0; i < count && !ret; i++)
		ret = vec_push(&node->after, (struct foreign_edge){ from[i] });
	free(from);
	if (!ret && step->after.count > count)
		return fail(-EBADMSG, "it has no edge %zu", step->after.count - 1);

	for (size_t i = 0; !ret && i < step->after.count; i++) {
		const struct foreign_edge *edge = &step->after.at[i];

		if (edge->from >= count)
			return fail(-EBADMSG, "it has no edge %zu", edge->from);
		memcpy(node->after.at[edge->from].data, edge->data, sizeof(edge->data));
	}
	return ret;
}

static int take_args(struct decoder *d, struct foreign_node *node)
{
	if (node->args_size > d->args.size - d->args_used)
		return fail(-EBADMSG, "the graph's args end before its own do");
	node->args = new_array(node->args_size, 1);
	if (!node->args)
		return no_memory();
	if (node->args_size)
		memcpy(node->args, d->args.bytes + d->args_used, node->args_size);
	d->args_used += node->args_size;
	return 0;
}

static int read_node(struct decoder *d, json_t *json)
{
	size_t index = d->foreign->nodes.count;
	const json_t *first = json_array_get(json, 0);
	uint64_t which = json_integer_value(first);
	const struct foreign_node *step;
	struct foreign_node *node;
	int ret;

	if (!json_is_integer(first) || which >= d->steps.nodes.count)
		return fail(-EBADMSG, "it does not start with the index of a step");
	step = &d->steps.nodes.at[which];
	ret = vec_push(&d->foreign->nodes, *step);
	if (ret)
		return ret;
	node = &d->foreign->nodes.at[index];
	node->after = (typeof(node->after)){};
	node->attributes = (attribute_vec){};
	for (size_t i = 0; i < step->attributes.count && !ret; i++)
		ret = vec_push(&node->attributes, step->attributes.at[i]);

	json_array_remove(json, 0);
	if (!ret)
		ret = read_edges(json, index, step, node);
	return ret || node->kind != FOREIGN_KERNEL ? ret : take_args(d, node);
}

int decode_nodes(struct loader *l, json_t *graph, size_t index, const struct gmm_list *slots,
		 struct foreign *foreign)
{
	struct decoder d = { l, slots, foreign,
			     new_array(json_array_size(l->kernel_defs), sizeof(size_t)) };
	const char *args = blob_name(ARGS_NAME, index);
	int ret = d.functions ? 0 : no_memory();

	if (!ret && checkpoint_entry(l->file, args))
		ret = loader_read(l, args, &d.args);
	if (!ret)
		ret = decode_each(&d, json_object_get(graph, "steps"), "step", read_step);
	if (!ret)
		ret = decode_each(&d, json_object_get(graph, "nodes"), "node", read_node);
	if (!ret && d.args_used < d.args.size)
		ret = fail(-EBADMSG, "it has more args than its nodes take");
	foreign_release(l->gmm->device, &d.steps);
	free(d.args.bytes);
	free(d.functions);
	return ret;
}
