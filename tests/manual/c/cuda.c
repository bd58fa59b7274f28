// SPDX-License-Identifier: GPL-2.0
/* The examples that call CUDA themselves. They are linked with the double. */
#include <cuda.h>

#include "harness.h"

#define BYTES (X_COUNT * sizeof(float))

static void cu(CUresult result)
{
	if (result)
		errx(1, "the driver gave %d", result);
}

static CUstream own_stream(void)
{
	CUcontext context;
	CUstream custream;

	cu(cuDevicePrimaryCtxRetain(&context, 0));
	cu(cuCtxSetCurrent(context));
	cu(cuStreamCreate(&custream, CU_STREAM_NON_BLOCKING));
	return custream;
}

static CUdeviceptr pointer_to(const struct gmm_tensor *tensor)
{
	void *address;

	check(gmm_address(gmm, tensor->id, &address));
	return (CUdeviceptr)address;
}

EXAMPLE(own)
{
	CUstream custream = own_stream();
	unsigned char last;
	size_t size = BYTES;
	gmm_id id = x.id;
	void *pointer;

	check(gmm_stream_sync(stream));
#include "own.inc"
	cu(cuStreamSynchronize(custream));
	cu(cuMemcpyDtoH(&last, (CUdeviceptr)pointer + size - 1, 1));
	assert(last == 7 && gmm_check(gmm, id) == -ESTALE);
}

static struct gmm_arena *arena;
static struct gmm_list *weights;

/* Copies a weight to the output. */
static CUgraph capture_step(struct gmm_list *bindings)
{
	static const char *const names[] = { "norm.weight", "y" };
	static struct gmm_tensor tensors[2];
	CUstream custream = own_stream();
	CUgraph cugraph;

	tensors[0] = *gmm_list_find(weights, names[0]);
	check(gmm_tensor_alloc(gmm, GMM_F32, 1, tensors[0].shape,
			       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .arena = arena),
			       &tensors[1]));
	*bindings = (struct gmm_list){ 2, tensors, names };

	cu(cuStreamBeginCapture(custream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	cu(cuMemcpyDtoDAsync(pointer_to(&tensors[1]), pointer_to(&tensors[0]), BYTES, custream));
	cu(cuStreamEndCapture(custream, &cugraph));
	return cugraph;
}

EXAMPLE(import)
{
	const uint32_t roles[] = { GMM_ROLE_WEIGHT, GMM_ROLE_OUTPUT };
	struct gmm_list bindings;
	struct gmm_graph *graph;
	gmm_id workspace;
	CUgraph cugraph;

#include "import.inc"
	check(gmm_graph_launch(graph, stream));
	assert(element(&bindings.tensors[1], 5) == 5);
}

EXAMPLE(reload)
{
	struct gmm_binding output = { .size = sizeof(output) };
	struct gmm_checkpoint *checkpoint;
	struct gmm_graphs *graphs;
	int ret;

#include "reload.inc"
	check(ret);
	check(gmm_graph_launch(graphs->graphs[0], stream));
	check(gmm_graph_binding(graphs->graphs[0], 1, &output));
	assert(element(&output.tensor, 5) == 5);
}
