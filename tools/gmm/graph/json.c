// SPDX-License-Identifier: MIT
/* gmm graph show --json. */
#include <inttypes.h>

#include "layout.h"
#include "outline.h"

/* A JSON list of what @convert makes of each element; NULL if memory runs out. */
#define list_of(convert, array, count)                                             \
	({                                                                         \
		json_t *list_ = json_array();                                      \
                                                                                   \
		for (size_t i_ = 0; list_ && i_ < (count); i_++) {                 \
			if (json_array_append_new(list_, convert(&(array)[i_]))) { \
				json_decref(list_);                                \
				list_ = NULL;                                      \
			}                                                          \
		}                                                                  \
		list_;                                                             \
	})

static json_t *dim_json(const int64_t *dim)
{
	return json_integer(*dim);
}

/* As gmmstat has them: few readers of JSON keep 64 bits in a number. */
static json_t *address_json(uint64_t address)
{
	return json_sprintf("%#" PRIx64, address);
}

/* Takes both over. */
static json_t *with_keys(json_t *json, json_t *keys)
{
	if (json_object_update(json, keys)) {
		json_decref(json);
		json = NULL;
	}
	json_decref(keys);
	return json;
}

static json_t *with_layout(json_t *json, const struct gmm_tensor *layout)
{
	return with_keys(json,
			 json_pack("{s:s, s:o, s:o}", "dtype", gmm_dtype_name(layout->dtype),
				   "shape", list_of(dim_json, layout->shape, layout->ndim),
				   "strides", list_of(dim_json, layout->strides, layout->ndim)));
}

static json_t *binding_json(const struct binding *binding)
{
	json_t *json = json_pack("{s:s, s:s, s:s, s:I}", "name", binding->name, "role",
				 gmm_role_name(binding->role), "place", binding->place, "bytes",
				 (json_int_t)layout_span(binding->layout));

	if (binding->address)
		json = with_keys(json,
				 json_pack("{s:o}", "address", address_json(binding->address)));
	return with_layout(json, binding->layout);
}

static json_t *operand_json(const struct operand *operand)
{
	return with_layout(json_pack("{s:s, s:I, s:b}", "binding", operand->binding->name, "offset",
				     (json_int_t)operand->offset, "write", operand->written),
			   operand->layout);
}

static json_t *pointer_json(const struct pointer *pointer)
{
	return json_pack("{s:s, s:s?, s:I}", "use", pointer->use, "binding",
			 pointer->binding ? pointer->binding->name : NULL, "offset",
			 (json_int_t)pointer->offset);
}

static json_t *imported_node_json(const struct node *node)
{
	const json_int_t *grid = node->grid, *block = node->block;
	json_t *json = json_pack("{s:s, s:O, s:O, s:o}", "op", node->op, "after", node->after,
				 "programmatic", node->programmatic, "pointers",
				 list_of(pointer_json, node->pointers, node->nr_pointers));

	if (!node->kernel)
		return with_keys(json, json_pack("{s:I}", "bytes", node->bytes));
	return with_keys(json, json_pack("{s:s, s:[III], s:[III], s:I, s:s}", "kernel",
					 node->kernel->name, "grid", grid[0], grid[1], grid[2],
					 "block", block[0], block[1], block[2], "shared_bytes",
					 node->shared, "args", node->args));
}

static json_t *node_json(const struct node *node)
{
	json_t *operands;

	if (is_imported(node))
		return imported_node_json(node);
	operands = list_of(operand_json, node->operands, node->nr_operands);
	if (!node->kernel)
		return json_pack("{s:s, s:O, s:s, s:o}", "op", node->op, "after", node->after,
				 "args", node->args, "operands", operands);
	return json_pack("{s:s, s:s, s:I, s:O, s:s, s:o}", "op", node->op, "kernel",
			 node->kernel->name, "count", (json_int_t)node->count, "after", node->after,
			 "args", node->args, "operands", operands);
}

static json_t *graph_json(const struct graph *graph)
{
	return json_pack("{s:s, s:I, s:I, s:I, s:o, s:o}", "name", graph->name, "edges",
			 (json_int_t)graph->nr_edges, "scratch_bytes",
			 (json_int_t)graph->scratch_bytes, "scratch_peak_bytes",
			 (json_int_t)graph->scratch_peak, "bindings",
			 list_of(binding_json, graph->bindings, graph->nr_bindings), "nodes",
			 list_of(node_json, graph->nodes, graph->nr_nodes));
}

static json_t *kernel_json(const struct kernel *kernel)
{
	return json_pack("{s:s, s:I, s:b, s:b}", "name", kernel->name, "params",
			 (json_int_t)json_array_size(kernel->params), "image", kernel->has_image,
			 "host_call", kernel->host_call);
}

static json_t *arena_json(const struct arena *arena)
{
	if (!arena->base)
		return json_null();
	return json_pack("{s:o, s:I, s:I, s:I, s:I, s:I}", "base", address_json(arena->base),
			 "capacity_bytes", arena->capacity, "storages",
			 (json_int_t)arena->nr_storages, "bytes", arena->bytes, "saved_bytes",
			 arena->saved, "zeroed_bytes", arena->zeroed);
}

json_t *outline_json(const struct outline *o)
{
	json_t *json = json_pack("{s:{s:s, s:s}}", "device", "arch", o->arch, "model", o->model);

	if (o->imported)
		json = with_keys(json,
				 json_pack("{s:{s:i, s:i, s:b, s:o}}", "imported", "processors",
					   o->processors, "driver", o->driver, "test", o->has_test,
					   "arena", arena_json(&o->arena)));
	return with_keys(json, json_pack("{s:o, s:o}", "kernels",
					 list_of(kernel_json, o->kernels, o->nr_kernels), "graphs",
					 list_of(graph_json, o->graphs, o->nr_graphs)));
}
