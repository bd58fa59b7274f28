// SPDX-License-Identifier: MIT
/* Loads captured graphs: adds each parsed graph to the context, and resolves its kernels. */
#include <string.h>

#include "graph/file/loader.h"

static int check(const struct graph_loader *l)
{
	const struct device *device = l->gmm->device;

	if (l->opts.weights || (l->opts.flags & GMM_GRAPH_LOAD_TEST))
		return fail(-EOPNOTSUPP, "only imported graphs are loaded with weights or a test");
	if (!strcmp(l->file.arch, device->arch) || (l->opts.flags & GMM_GRAPH_LOAD_ANY_DEVICE))
		return 0;
	return fail(
		-EXDEV,
		"it was captured on another device, %.40s (%.100s), and this is %s (%s); " ANY_DEVICE_ADVICE,
		l->file.arch, l->file.model, device->arch, device->model);
}

static int begin(struct graph_loader *l)
{
	l->kernels = new_array(l->file.kernels.count, sizeof(struct gmm_kernel *));
	return l->kernels ? 0 : no_memory();
}

static int load_kernel(struct graph_loader *l, const struct parsed_kernel *kernel)
{
	struct gmm_kernel_def def = { .name = kernel->name,
				      .flags = kernel->signature.host_call ? GMM_KERNEL_HOST_CALL :
									     0,
				      .args_size = kernel->signature.args_size,
				      .params = kernel->signature.params,
				      .nr_params = kernel->signature.nr_params };
	struct image *image;

	/* The host backend finds a kernel by its name alone. */
	if (kernel->image && l->gmm->device->is_gpu) {
		int ret = loader_image(l, kernel, &image);

		if (ret)
			return fail_in(ret, "kernel \"%s\"", def.name);
		def.image = image->bytes;
		def.image_size = image->size;
	}
	return kernel_import(l->gmm, &def, &l->kernels[kernel->index]);
}

static int resolve_kernels(struct graph_loader *l, struct gmm_graph *graph)
{
	for (size_t i = 0; i < graph->nodes.count; i++) {
		struct op *op = graph->nodes.at[i];
		const struct parsed_kernel *kernel;
		int ret;

		if (!op->kernel)
			continue;
		kernel = parsed_kernel_of(op);
		ret = l->kernels[kernel->index] ? 0 : load_kernel(l, kernel);
		/* -EINVAL means that the file does not match the kernel of that name. */
		if (ret)
			return fail_in(ret == -EINVAL ? -EBADMSG : ret, "node %zu", i);
		op->kernel = l->kernels[kernel->index];
	}
	return 0;
}

static int build(struct graph_loader *l, struct parsed_graph *parsed, struct gmm_graph **out)
{
	struct gmm_graph *graph = *out = parsed->graph;
	int ret;

	parsed->graph = NULL;
	graph_register(graph, l->gmm, &graph_captured_ops);
	ret = resolve_kernels(l, graph);

	/* A graph allocates its scratch at its first launch, so each only has to fit alone. */
	l->charged[GMM_HOST] = l->charged[GMM_DEVICE] = 0;
	for (size_t i = 0; i < graph->count && !ret; i++)
		if (graph->bindings[i].role == GMM_ROLE_SCRATCH)
			ret = loader_charge(l, graph->bindings[i].place, graph->bindings[i].extent);
	return ret ? ret : graph_finish(graph, l->opts.area);
}

const struct loader_ops loader_captured_ops = { check, begin, build };
