// SPDX-License-Identifier: MIT
/* Saves imported graphs as they were captured, and refuses one that a load would change. */
#include <string.h>

#include "graph/file/encode.h"
#include "stream/wait.h"

struct kernel_ref {
	const struct foreign_function *function;
	size_t image;
};

struct imported_save {
	const struct gmm_graphs *graphs;
	struct gmm *gmm;
	bool test;
	uint32_t caveats;
	struct gmm_arena *arena;
	VEC(struct kernel_ref) kernels;
	VEC(struct foreign_image) images;
	blob_vec blobs;
};

/* A library may have set other attributes by the time that the next graph is imported. */
static bool same_function(const struct foreign_function *a, const struct foreign_function *b)
{
	if (a->function != b->function || a->attributes.count != b->attributes.count)
		return false;
	for (size_t i = 0; i < a->attributes.count; i++)
		if (a->attributes.at[i].id != b->attributes.at[i].id ||
		    memcmp(a->attributes.at[i].value, b->attributes.at[i].value, ATTRIBUTE_SIZE) !=
			    0)
			return false;
	return true;
}

static size_t kernel_index(const struct imported_save *s, const struct foreign_function *function)
{
	size_t i = 0;

	while (i < s->kernels.count && !same_function(s->kernels.at[i].function, function))
		i++;
	return i;
}

static bool same_image(const struct foreign_image *a, const struct foreign_image *b)
{
	return a->size == b->size && (a->bytes == b->bytes || !memcmp(a->bytes, b->bytes, a->size));
}

static int add_kernel(struct imported_save *s, const struct foreign_function *function)
{
	struct device *device = s->gmm->device;
	struct kernel_ref kernel = { function };
	struct foreign_image image;
	int ret;

	if (kernel_index(s, function) < s->kernels.count)
		return 0;
	ret = json_check_utf8("kernel", function->name);
	if (!ret)
		ret = device->graphs->find_image(device, function, &image);
	if (ret)
		return ret;
	s->caveats |= image.has_globals ? GMM_GRAPH_SAVED_GLOBALS : 0;
	while (kernel.image < s->images.count && !same_image(&s->images.at[kernel.image], &image))
		kernel.image++;
	if (kernel.image == s->images.count)
		ret = vec_push(&s->images, image);
	return ret ? ret : vec_push(&s->kernels, kernel);
}

/* The file saves the slots, so they must be alive and current. Caller holds gmm_graph.lock. */
static int check_memory(const struct imported_save *s, const struct gmm_graph *graph)
{
	for (size_t i = graph->nr_named; i < graph->count; i++) {
		const struct binding *hidden = &graph->bindings[i];

		if (gmm_check(s->gmm, graph->tensors[i].id))
			return fail_in(-ESTALE,
				       hidden->kind == BINDING_SLOT ? "the slot of binding \"%s\"" :
								      "memory that %s points at",
				       hidden->name);
	}
	for (size_t i = 0; i < graph->nr_named; i++) {
		const struct binding *binding = &graph->bindings[i];
		bool matters =
			s->test || (binding->role == GMM_ROLE_STATE && !is_external(binding));

		if (matters && binding->extent &&
		    (uintptr_t)binding->addr != slot_address(graph, i))
			return fail(-EINVAL, "%s \"%s\" is not bound to its slot; bind that first",
				    gmm_role_name(binding->role), binding->name);
	}
	return 0;
}

static int add_graph(struct imported_save *s, struct gmm_graph *graph)
{
	const struct import *import = graph->import;
	int ret = error_restore(&import->save_blocker);

	if (ret)
		return ret;
	if (import->arena && s->arena && import->arena != s->arena)
		return fail(-EXDEV, "it points into another arena than the graphs before it");
	s->arena = s->arena ? s->arena : import->arena;

	ret = with_lock(&graph->lock, check_memory(s, graph));

	for (size_t i = 0; i < import->foreign.nodes.count && !ret; i++) {
		const struct foreign_node *node = &import->foreign.nodes.at[i];

		if (node->kind == FOREIGN_KERNEL)
			ret = add_kernel(s, &import->foreign.functions.at[node->function]);
		if (ret)
			error_prefix("%s", node_name(&import->foreign, i));
	}
	return ret;
}

/* Encodes a number, and bytes without their trailing zeroes. */
static json_t *tagged_json(uint64_t tag, const unsigned char *bytes, size_t size)
{
	while (size && !bytes[size - 1])
		size--;
	return with_item(json_dims(1, (int64_t[]){ tag }), encode_hex(bytes, size));
}

static json_t *attributes_json(const attribute_vec *attributes)
{
	json_t *json = json_array();

	for (size_t i = 0; i < attributes->count; i++)
		json = with_item(json, tagged_json(attributes->at[i].id, attributes->at[i].value,
						   ATTRIBUTE_SIZE));
	return json;
}

static json_t *kernel_json(const struct kernel_ref *kernel)
{
	const struct foreign_function *f = kernel->function;
	json_t *json = json_pack("{s:s, s:I}", "name", f->name, "image", (json_int_t)kernel->image);
	json_t *params = json_array();

	for (size_t i = 0; i < f->params.count; i++)
		params = with_item(params,
				   json_pack("{s:i, s:i}", "offset", (int)f->params.at[i].offset,
					     "size", (int)f->params.at[i].size));
	return with_key(with_key(json, "params", params), "attributes",
			attributes_json(&f->attributes));
}

static json_t *launch_json(const struct imported_save *s, const struct foreign *foreign,
			   const struct foreign_node *node, json_t *json)
{
	json = with_key(json, "kernel",
			json_integer(kernel_index(s, &foreign->functions.at[node->function])));
	json = encode_launch_keys(json, node);
	json = with_key(json, "shared", json_integer(node->shared));
	json = with_key(json, "packed", json_boolean(node->packed));
	json = with_key(json, "args_size", json_integer(node->args_size));
	return with_key(json, "attributes", attributes_json(&node->attributes));
}

static json_t *operand_json(const struct foreign_operand *operand)
{
	return json_pack("{s:I, s:I, s:I}", "at", (json_int_t)operand->captured.addr, "pitch",
			 (json_int_t)operand->pitch, "rows", (json_int_t)operand->rows);
}

static json_t *transfer_json(const struct foreign_node *node, json_t *json)
{
	json = with_key(json, "extent",
			json_dims(3, (int64_t[]){ node->width, node->height, node->depth }));
	json = with_key(json, "dst", operand_json(&node->operands[0]));
	if (node->kind == FOREIGN_COPY)
		return with_key(json, "src", operand_json(&node->operands[1]));
	json = with_key(json, "value", json_integer(node->value));
	return with_key(json, "element_size", json_integer(node->element_size));
}

static json_t *step_json(const struct imported_save *s, const struct foreign *foreign,
			 const struct foreign_node *node)
{
	static const unsigned char ordinary[EDGE_DATA_SIZE];
	json_t *json = json_pack("{s:s}", "op", foreign_op_name(node->kind));
	json_t *edges = json_array();

	for (size_t i = 0; i < node->after.count; i++) {
		const struct foreign_edge *edge = &node->after.at[i];

		if (memcmp(edge->data, ordinary, sizeof(ordinary)) != 0)
			edges = with_item(edges, tagged_json(i, edge->data, sizeof(edge->data)));
	}
	json = with_key(json, "edge_data", edges);
	if (node->kind == FOREIGN_KERNEL)
		return launch_json(s, foreign, node, json);
	return node->kind == FOREIGN_EMPTY ? json : transfer_json(node, json);
}

/* Host memory moves at a load, so an operand in it is saved as an offset in its binding. */
static bool relocate(const struct gmm_graph *graph, const struct typed_operand *site, json_t *steps)
{
	const struct foreign_node *node = &graph->import->foreign.nodes.at[site->node];
	json_t *json =
		json_object_get(json_array_get(steps, site->node), site->operand ? "src" : "dst");
	uint64_t offset =
		node->operands[site->operand].captured.addr - slot_address(graph, site->binding);

	return graph->bindings[site->binding].place != GMM_HOST ||
	       (!json_object_set_new(json, "binding", json_integer(site->binding)) &&
		!json_object_set_new(json, "at", json_integer(offset)));
}

/* Returns the index of @step in @distinct, to which it is added if it is new. */
static json_t *step_index(json_t *step, json_t *distinct, json_t *indices)
{
	char *text = json_to_text(step);
	json_t *index;

	if (text && !json_object_get(indices, text) && !json_array_append(distinct, step))
		json_object_set_new(indices, text, json_integer(json_array_size(distinct) - 1));
	index = json_incref(json_object_get(indices, text));
	free(text);
	return index;
}

/*
 * A model's layers launch the same kernels on different addresses. Everything but the edges and the
 * arguments is written once, so a load has little to parse.
 */
static json_t *nodes_json(const struct imported_save *s, const struct gmm_graph *graph,
			  json_t *distinct)
{
	const struct import *import = graph->import;
	json_t *steps = json_array(), *indices = json_object(), *nodes = json_array();
	bool complete = true;

	for (size_t i = 0; i < import->foreign.nodes.count; i++)
		steps = with_item(steps,
				  step_json(s, &import->foreign, &import->foreign.nodes.at[i]));
	for (size_t i = 0; i < import->typed_operands.count; i++)
		complete &= relocate(graph, &import->typed_operands.at[i], steps);

	for (size_t i = 0; i < import->foreign.nodes.count; i++) {
		const struct foreign_node *node = &import->foreign.nodes.at[i];
		json_t *step = complete ? json_array_get(steps, i) : NULL;
		json_t *json = with_item(json_array(), step_index(step, distinct, indices));

		for (size_t k = 0; k < node->after.count; k++)
			json = with_item(json, json_integer(node->after.at[k].from));
		nodes = with_item(nodes, json);
	}
	json_decref(steps);
	json_decref(indices);
	return nodes;
}

static json_t *imported_json(const struct imported_save *s, struct gmm_graph *graph)
{
	struct layout_table layouts = { json_array(), json_object() };
	json_t *bindings = encode_bindings(graph, &layouts), *steps = json_array(), *json;
	bool complete = true;

	for (size_t i = 0; i < graph->nr_named; i++)
		if (graph->bindings[i].extent && arena_has(s->arena, slot_address(graph, i)))
			complete &= !json_object_set_new(json_array_get(bindings, i), "address",
							 json_integer(slot_address(graph, i)));
	json = encode_graph(graph, &layouts, bindings, nodes_json(s, graph, steps));
	json = with_key(json, "steps", steps);
	return with_key(json, "opaque", complete ? json_boolean(graph->import->all_opaque) : NULL);
}

static int add_args(blob_vec *blobs, const struct foreign *foreign, size_t index)
{
	const struct foreign_node *nodes = foreign->nodes.at;
	struct blob blob = {};
	char *end;

	for (size_t i = 0; i < foreign->nodes.count; i++)
		blob.size += nodes[i].args_size;
	if (!blob.size)
		return 0;
	blob.bytes = blob.text = end = malloc(blob.size);
	if (!end)
		return no_memory();
	for (size_t i = 0; i < foreign->nodes.count; i++)
		if (nodes[i].args_size)
			end = mempcpy(end, nodes[i].args, nodes[i].args_size);
	return encode_add_blob(blobs, blob, blob_name(ARGS_NAME, index));
}

/* Takes ownership of @arena. */
static int add_code(struct imported_save *s, json_t *arena)
{
	const struct device *device = s->gmm->device;
	json_t *kernels = json_array(), *json;
	int ret;

	for (size_t i = 0; i < s->kernels.count; i++)
		kernels = with_item(kernels, kernel_json(&s->kernels.at[i]));
	json = with_key(encode_manifest(s->graphs, kernels), "arena", arena);
	json = with_key(json, "processors", json_integer(device->processors));
	json = with_key(json, "driver", json_integer(device->driver_version));
	ret = encode_add_json(&s->blobs, with_key(json, "test", json_boolean(s->test)),
			      MANIFEST_NAME);

	for (size_t i = 0; i < s->graphs->count && !ret; i++) {
		struct gmm_graph *graph = s->graphs->graphs[i];

		ret = encode_add_json(&s->blobs, imported_json(s, graph), blob_name(GRAPH_NAME, i));
		if (!ret)
			ret = add_args(&s->blobs, &graph->import->foreign, i);
	}
	for (size_t i = 0; i < s->images.count && !ret; i++)
		ret = encode_add_blob(&s->blobs,
				      (struct blob){ .bytes = s->images.at[i].bytes,
						     .size = s->images.at[i].size },
				      blob_name(IMAGE_NAME, i));
	return ret;
}

int graph_save_imported(const struct gmm_graphs *graphs, const char *path, uint32_t flags,
			uint32_t *caveats)
{
	struct imported_save s = { graphs, graphs->graphs[0]->gmm, flags & GMM_GRAPH_SAVE_TEST };
	id_vec temporaries = {};
	json_t *arena = NULL;
	int ret = 0;

	for (size_t i = 0; i < graphs->count && !ret; i++) {
		ret = add_graph(&s, graphs->graphs[i]);
		if (ret)
			error_prefix("graph \"%s\"", graphs->names[i]);
	}
	if (!ret)
		ret = graph_snapshot_arena(graphs, s.arena, &s.blobs, &arena);
	/* A launch may write any of the arena, and not only what it was seen to point at. */
	stream_wait_all(s.gmm);
	if (!ret && s.test)
		ret = encode_selftest(graphs, &s.blobs, &temporaries);
	if (!ret)
		ret = add_code(&s, json_incref(arena));
	if (!ret)
		ret = encode_write_blobs(s.gmm, &s.blobs, KIND_IMPORTED, path);

	*caveats = s.caveats;
	json_decref(arena);
	import_free_ids(s.gmm, &temporaries);
	encode_release_blobs(&s.blobs);
	free(s.kernels.at);
	free(s.images.at);
	return ret;
}
