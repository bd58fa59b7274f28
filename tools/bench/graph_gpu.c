// SPDX-License-Identifier: MIT
/*
 * Times gmm_graph_launch() beside cuGraphLaunch(), and prints JSON for graph_gpu.py.
 *
 * Both graphs are one chain of the same kernel on the same memory, with a weight for
 * each node. The bare one has a stream of its own: sharing gmm's would cost gmm an event.
 */
#include <dlfcn.h>

#include <cuda.h>

#include "graph_kernels.h"
#include "graph_fixture.h"

/* The block size with which gmm launches a kernel. */
#define BLOCK_THREADS 256

#define STRING(word) #word
/* Expands cuda.h's macros first, since they add the versions to the names. */
#define DRIVER(name) ((typeof(&(name)))driver_symbol(STRING(name)))
#define CALL(name, ...) need(DRIVER(name)(__VA_ARGS__) == CUDA_SUCCESS, #name)

extern const char graph_kernels_image[], graph_kernels_image_end[];

static struct fixture fixture;
static struct gmm_graph *graph;
static uint32_t launches;

static struct {
	CUgraphExec exec;
	CUstream stream;
	typeof(&cuGraphLaunch) launch;
	typeof(&cuStreamSynchronize) sync;
} bare;

struct variant {
	int (*launch)(void);
	int (*sync)(void);
	double call[ROUNDS], whole[ROUNDS];
};

static void *driver_symbol(const char *name)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	void *symbol = driver ? dlsym(driver, name) : NULL;

	need(symbol != NULL, name);
	return symbol;
}

static void capture_checked(size_t nodes)
{
	struct gmm_kernel *kernel;

	need(!register_accumulate(fixture.gmm, graph_kernels_image,
				  (uintptr_t)graph_kernels_image_end -
					  (uintptr_t)graph_kernels_image,
				  &kernel) &&
		     !gmm_capture_begin(fixture.stream),
	     "no capture");
	for (size_t i = 0; i < nodes; i++) {
		struct gmm_tensor operands[] = { *fixture.sum, fixture.terms[i] };

		need(!gmm_launch(fixture.stream, kernel, 1, NULL,
				 &(struct gmm_list){ 2, operands }),
		     "a node was refused");
	}
	graph = fixture_capture_end(&fixture);
}

static void *address_of(const struct gmm_tensor *tensor)
{
	void *addr;

	need(!gmm_address(fixture.gmm, tensor->id, &addr), "no address");
	return addr;
}

static void add_bare_nodes(CUgraph chain, CUfunction function, size_t nodes)
{
	CUgraphNode last = NULL;

	for (size_t i = 0; i < nodes; i++) {
		struct accumulate_args args = { address_of(fixture.sum),
						address_of(&fixture.terms[i]) };
		CUDA_KERNEL_NODE_PARAMS params = {
			.func = function,
			.gridDimX = 1,
			.gridDimY = 1,
			.gridDimZ = 1,
			.blockDimX = BLOCK_THREADS,
			.blockDimY = 1,
			.blockDimZ = 1,
			.kernelParams = (void *[]){ &(uint64_t){ 1 }, &args },
		};
		CUgraphNode before = last;

		CALL(cuGraphAddKernelNode, &last, chain, i ? &before : NULL, i > 0, &params);
	}
}

static void build_bare(size_t nodes)
{
	CUfunction function;
	CUcontext context;
	CUmodule module;
	CUdevice device;
	CUgraph chain;

	CALL(cuDeviceGet, &device, 0);
	CALL(cuDevicePrimaryCtxRetain, &context, device);
	CALL(cuCtxSetCurrent, context);
	CALL(cuStreamCreate, &bare.stream, CU_STREAM_NON_BLOCKING);
	CALL(cuModuleLoadData, &module, graph_kernels_image);
	CALL(cuModuleGetFunction, &function, module, "bench_accumulate");
	CALL(cuGraphCreate, &chain, 0);
	add_bare_nodes(chain, function, nodes);
	CALL(cuGraphInstantiateWithFlags, &bare.exec, chain, 0);
	CALL(cuGraphDestroy, chain);
	bare.launch = DRIVER(cuGraphLaunch);
	bare.sync = DRIVER(cuStreamSynchronize);
}

static int launch_checked(void)
{
	return gmm_graph_launch(graph, fixture.stream);
}

static int sync_checked(void)
{
	return gmm_stream_sync(fixture.stream);
}

static int launch_bare(void)
{
	return bare.launch(bare.exec, bare.stream);
}

static int sync_bare(void)
{
	return bare.sync(bare.stream);
}

/* Waits for each launch, so that none is delayed by a full queue. */
static void time_round(struct variant *variant, int round, double duration)
{
	double call = 0, whole = 0;
	uint32_t count = 0;

	do {
		double start = now();

		need(!variant->launch(), "a launch was refused");
		call += now() - start;
		need(!variant->sync(), "a launch failed");
		whole += now() - start;
		count++;
	} while (whole < duration);
	variant->call[round] = call / count;
	variant->whole[round] = whole / count;
	launches += count;
}

int main(int argc, char **argv)
{
	struct variant ours = { launch_checked, sync_checked }, theirs = { launch_bare, sync_bare };
	size_t nodes = argc == 3 ? strtoul(argv[1], NULL, 10) : 0;
	double duration;

	if (!nodes) {
		fprintf(stderr, "Usage: graph_gpu NODES MILLISECONDS_PER_ROUND\n");
		return 2;
	}
	duration = strtod(argv[2], NULL) * 1e6;
	fixture_open(&fixture, "cuda:0", nodes);
	capture_checked(nodes);
	build_bare(nodes);
	/* The first round warms up, and is overwritten. */
	for (int i = 0; i <= ROUNDS; i++) {
		time_round(&ours, i % ROUNDS, duration);
		time_round(&theirs, i % ROUNDS, duration);
	}
	fixture_close(&fixture, launches * nodes);

	print_rounds("{", "gmm call", ours.call);
	print_rounds(", ", "gmm whole", ours.whole);
	print_rounds(", ", "bare call", theirs.call);
	print_rounds(", ", "bare whole", theirs.whole);
	puts("}");
	return 0;
}
