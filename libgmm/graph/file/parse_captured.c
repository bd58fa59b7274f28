// SPDX-License-Identifier: MIT
/* Parses captured graphs. Each node passes the same checks as an operation from a caller. */
#include <string.h>

#include "graph/file/parse_fields.h"
#include "tensor/ops.h"

/* The largest args of any operation, in bytes. */
#define ARGS_MAX (GMM_PUT_MAX > KERNEL_ARGS_MAX ? GMM_PUT_MAX : KERNEL_ARGS_MAX)

static int parse_param(struct gmm_kernel *signature, json_t *json)
{
	struct gmm_param *param = &signature->params[signature->nr_params++];
	const char *dtype = NULL;
	json_int_t offset;
	int write;
	int ret = unpack(json, "{s:I, s:b, s?s}", "offset", &offset, "write", &write, "dtype",
			 &dtype);

	if (ret)
		return ret;
	param->offset = min_u64(offset, UINT32_MAX);
	param->access = write ? GMM_WRITE : GMM_READ;
	return dtype ? graph_parse_dtype(dtype, &param->dtype) : 0;
}

static int parse_kernel(struct graph_file *file, json_t *json)
{
	struct parsed_kernel *kernel;
	json_int_t args_size;
	int host_call;
	int ret = unpack(json, "{s:I, s:b}", "args_size", &args_size, "host_call", &host_call);

	if (!ret)
		ret = graph_parse_new_kernel(file, json, &kernel);
	if (!ret)
		ret = parse_each(&kernel->signature, json, "params", "param", parse_param);
	if (ret)
		return ret;
	kernel->signature.host_call = host_call;
	kernel->signature.args_size = args_size;
	if (host_call && kernel->image)
		return fail(-EBADMSG, "it is a host call, and has an image");
	return kernel_check_def(GMM_OPTS(gmm_kernel_def, .args_size = args_size,
					 .params = kernel->signature.params,
					 .nr_params = kernel->nr_params));
}

int graph_parse_captured_manifest(struct graph_file *file)
{
	return parse_each(file, file->manifest, "kernels", "kernel", parse_kernel);
}

struct node_parser {
	const struct graph_parser *p;
	VEC(struct gmm_tensor) operands;
};

static int parse_kind(const struct graph_file *file, json_t *json, struct op_request *request)
{
	json_int_t kernel, count;
	const char *name;
	int ret = unpack(json, "{s:s}", "op", &name);

	if (ret)
		return ret;
	for (request->kind = 0; strcmp(name, op_name(request->kind)) != 0; request->kind++)
		if (request->kind == OP_KERNEL)
			return fail(-EBADMSG, "operation \"%.40s\" is unknown", name);
	if (request->kind != OP_KERNEL)
		return 0;

	ret = unpack(json, "{s:I, s:I}", "kernel", &kernel, "count", &count);
	if (!ret)
		ret = graph_parse_index(kernel, file->kernels.count, "kernel");
	if (ret)
		return ret;
	request->count = count;
	request->kernel = &file->kernels.at[kernel]->signature;
	return 0;
}

/* Until the operation is made, the tensor's id holds the index of the binding. */
static int parse_operand(struct node_parser *n, const json_t *json)
{
	struct gmm_tensor tensor;
	int64_t fields[3];
	int ret;

	if (json_array_size(json) != ARRAY_SIZE(fields) || !json_read_dims(json, fields))
		return fail(-EBADMSG, "it is not a binding, an offset and a layout");
	ret = graph_parse_index(fields[0], n->p->parsed->graph->count, "binding");
	if (!ret)
		ret = graph_parse_index(fields[2], n->p->layouts.count, "layout");
	if (ret)
		return ret;
	tensor = n->p->layouts.at[fields[2]];
	tensor.id = fields[0];
	tensor.offset = fields[1];
	return vec_push(&n->operands, tensor);
}

static int parse_node(struct node_parser *n, json_t *json)
{
	struct gmm_graph *graph = n->p->parsed->graph;
	unsigned char args[ARGS_MAX];
	struct op_request request = { .args = args };
	const char *hex = "";
	json_t *after;
	struct op *op;
	int ret = parse_kind(n->p->file, json, &request);

	n->operands.count = 0;
	if (!ret)
		ret = unpack(json, "{s:o, s?s}", "after", &after, "args", &hex);
	if (!ret)
		ret = parse_each(n, json, "operands", "operand", parse_operand);
	request.tensors = n->operands.at;
	request.nr_tensors = n->operands.count;
	if (!ret)
		ret = graph_parse_hex(hex, args, tensor_op_args_size(&request), "args");
	if (!ret)
		ret = tensor_op_create(&request, &op);
	if (ret)
		return ret;

	for (size_t i = 0; i < op->nr_operands; i++) {
		op->operands[i].binding = op->operands[i].tensor.id;
		op->operands[i].tensor.id = 0;
	}
	ret = graph_add_op(graph, op);
	return ret ?: graph_parse_edges(after, graph->nodes.count - 1, &op->after, &op->nr_after);
}

int graph_parse_captured(struct graph_parser *p, json_t *json)
{
	struct node_parser n = { p };
	int ret = parse_each(&n, json, "nodes", "node", parse_node);

	free(n.operands.at);
	return ret;
}
