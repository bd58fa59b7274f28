// SPDX-License-Identifier: MIT
/*
 * gmm_graphs_describe(): a parsed graph file as JSON. Documentation/commands.rst has the keys.
 *
 * It returns what parse.h finds. Unlike a struct, JSON can gain keys without changing the ABI.
 */
#include <inttypes.h>
#include <string.h>

#include "graph/file/encode.h"
#include "graph/file/parse.h"

/* The offset of the type in a CUgraphEdgeData, and the programmatic type. */
#define EDGE_TYPE_OFFSET 2
#define EDGE_PROGRAMMATIC 1

/* An address is a string, as in gmmstat: few JSON parsers keep 64 bits in a number. */
static json_t *describe_address(uint64_t address)
{
	return json_sprintf("%#" PRIx64, address);
}

static json_t *with_number(json_t *json, const char *key, uint64_t number)
{
	return with_key(json, key, json_integer(number));
}

static json_t *describe_op(const struct op *op)
{
	json_t *json = json_pack("{s:s}", "op", op_name(op->kind));
	json_t *after = json_array(), *operands = json_array();

	for (size_t i = 0; i < op->nr_after; i++)
		after = with_item(after, json_integer(op->after[i]));
	for (const struct operand *o = op->operands; o < op->operands + op->nr_operands; o++) {
		json_t *each = json_pack("{s:I, s:I, s:b}", "binding", (json_int_t)o->binding,
					 "offset", (json_int_t)o->tensor.offset, "write", o->write);

		operands = with_item(operands, encode_layout_keys(each, &o->tensor));
	}
	if (op->kernel) {
		json = with_number(json, "kernel", parsed_kernel_of(op)->index);
		json = with_number(json, "count", op->count);
	}
	json = with_key(json, "after", after);
	json = with_key(json, "args", encode_hex(op->args, op->args_size));
	return with_key(json, "operands", operands);
}

static json_t *describe_pointer(const struct graph_file *file, const struct parsed_graph *parsed,
				const char *use, uint64_t addr)
{
	ssize_t slot = parsed_slot_at(parsed, addr);
	uint64_t start = slot < 0 ? file->arena.base : parsed->slots[slot].start;

	return json_pack("{s:s, s:o, s:I}", "use", use, "binding",
			 slot < 0 ? json_null() : json_integer(slot), "offset",
			 (json_int_t)(addr - start));
}

static json_t *describe_foreign(const struct graph_file *file, const struct parsed_graph *parsed,
				const struct foreign_node *node)
{
	json_t *after = json_array(), *programmatic = json_array(), *pointers = json_array(), *json;
	uint64_t word;

	for (size_t i = 0; i < node->after.count; i++) {
		after = with_item(after, json_integer(node->after.at[i].from));
		if (node->after.at[i].data[EDGE_TYPE_OFFSET] == EDGE_PROGRAMMATIC)
			programmatic =
				with_item(programmatic, json_integer(node->after.at[i].from));
	}
	for (size_t i = 0; i < foreign_nr_operands(node); i++)
		pointers =
			with_item(pointers, describe_pointer(file, parsed, i ? "reads" : "writes",
							     node->operands[i].captured.addr));
	for (size_t at = 0; at + sizeof(word) <= node->args_size; at += sizeof(word)) {
		memcpy(&word, node->args + at, sizeof(word));
		if (word - file->arena.base < file->arena.capacity)
			pointers = with_item(pointers, describe_pointer(file, parsed, "has", word));
	}
	json = json_pack("{s:s, s:o, s:o, s:o}", "op", foreign_op_name(node->kind), "after", after,
			 "programmatic", programmatic, "pointers", pointers);
	if (node->kind != FOREIGN_KERNEL)
		return with_number(json, "bytes", node->width * node->height * node->depth);
	json = encode_launch_keys(with_number(json, "kernel", node->function), node);
	json = with_number(json, "shared_bytes", node->shared);
	return with_key(json, "args", encode_hex(node->args, node->args_size));
}

static json_t *describe_graph(const struct graph_file *file, const struct parsed_graph *parsed)
{
	json_t *bindings = json_array(), *nodes = json_array();
	const struct gmm_graph *graph = parsed->graph;
	json_int_t edges = 0, scratch = 0;

	for (size_t i = 0; i < graph->count; i++) {
		const struct binding *binding = &graph->bindings[i];
		json_t *json = with_number(encode_binding(binding), "bytes", binding->extent);

		if (parsed_slot_in_arena(parsed, i))
			json = with_key(json, "address", describe_address(parsed->slots[i].start));
		bindings = with_item(bindings, encode_layout_keys(json, &graph->tensors[i]));
		scratch += binding->role == GMM_ROLE_SCRATCH ? binding->extent : 0;
	}
	for (size_t i = 0; i < graph->nodes.count; i++) {
		nodes = with_item(nodes, describe_op(graph->nodes.at[i]));
		edges += graph->nodes.at[i]->nr_after;
	}
	for (size_t i = 0; i < parsed->foreign.nodes.count; i++) {
		nodes = with_item(nodes,
				  describe_foreign(file, parsed, &parsed->foreign.nodes.at[i]));
		edges += parsed->foreign.nodes.at[i].after.count;
	}
	return json_pack("{s:s, s:I, s:I, s:I, s:o, s:o}", "name", parsed->name, "edges", edges,
			 "scratch_bytes", scratch, "scratch_peak_bytes",
			 (json_int_t)graph->scratch_peak, "bindings", bindings, "nodes", nodes);
}

static json_t *describe_arena(const struct parsed_arena *arena)
{
	json_t *json;

	if (!arena->base)
		return json_null();
	json = with_key(json_object(), "base", describe_address(arena->base));
	json = with_number(json, "capacity_bytes", arena->capacity);
	json = with_number(json, "storages", arena->nr_storages);
	json = with_number(json, "bytes", arena->bytes);
	json = with_number(json, "saved_bytes", arena->saved_bytes);
	return with_number(json, "zeroed_bytes", arena->zeroed_bytes);
}

static json_t *describe_file(const struct graph_file *file)
{
	json_t *json =
		json_pack("{s:{s:s, s:s}}", "device", "arch", file->arch, "model", file->model);
	json_t *kernels = json_array(), *graphs = json_array();

	if (file->kind == GRAPH_FILE_IMPORTED)
		json = with_key(json, "imported",
				json_pack("{s:i, s:i, s:b, s:o}", "processors", file->processors,
					  "driver", file->driver, "test", file->has_test, "arena",
					  describe_arena(&file->arena)));
	for (size_t i = 0; i < file->kernels.count; i++) {
		const struct parsed_kernel *k = file->kernels.at[i];

		kernels = with_item(kernels,
				    json_pack("{s:s, s:I, s:b, s:b}", "name", k->name, "params",
					      (json_int_t)k->nr_params, "image", !!k->image,
					      "host_call", k->signature.host_call));
	}
	for (size_t i = 0; i < file->graphs.count; i++)
		graphs = with_item(graphs, describe_graph(file, &file->graphs.at[i]));
	return with_key(with_key(json, "kernels", kernels), "graphs", graphs);
}

int gmm_graphs_describe(const char *path, const char *name, char **out)
{
	struct graph_file file = {};
	int ret = path && out ? checkpoint_open_safetensors(path, &file.checkpoint) : fail_null();
	json_t *json;
	char *text;

	if (ret)
		return ret;
	ret = graph_parse_manifest(&file) ?: graph_parse_graphs(&file, name);
	json = ret ? NULL : describe_file(&file);
	graph_file_release(&file);
	text = json ? json_to_text(json) : NULL;
	json_decref(json);
	if (!ret && !text)
		ret = no_memory();
	if (ret)
		return fail_in(ret, "%s", path);
	*out = text;
	return 0;
}
