// SPDX-License-Identifier: GPL-2.0
/*
 * Questions about cuGraphExecUpdate: what it changes, from when, and what a refusal leaves.
 *
 * Each moves a graph of a kernel, a copy and a host node from old operands to new ones. "old
 * kernel=old" and "new kernel=new" mean that the kernel wrote to that set, and "blank" that it did
 * not. The updates of update_refused should succeed: after a queued launch, and after the old
 * memory is freed. Those of update_mismatch should fail and change nothing.
 */
#include <stdatomic.h>
#include <sys/mman.h>

#include "conformance_kernels.h"
#include "setup.h"

#define SIZE 4096
/* Far longer than a launch and an update take. */
#define DELAY_NS 300000000

/* What one graph works on. A kernel stores @byte, a copy uploads it, and a host node counts. */
struct operands {
	int byte;
	CUdeviceptr stored, copied;
	char *source;
	atomic_int calls;
};

static struct operands old = { .byte = OLD }, new = { .byte = NEW };

enum {
	ALLOCATED,
	MAPPED
};

static void operands_make(struct operands *with, int memory)
{
	if (memory == MAPPED) {
		CUmemGenericAllocationHandle handle = physical_new();

		with->stored = reservation_new(1);
		physical_map(with->stored, handle);
		MUST(MemRelease, handle);
		device_fill(with->stored, granule(), BLANK);
	} else {
		/* Large enough to share no block, so that freeing it unmaps it. */
		with->stored = device_new(2 * MIB, BLANK);
	}
	with->copied = with->stored + SIZE;
	with->source = registered_new(SIZE, with->byte);
}

static void operands_free(const struct operands *with, int memory)
{
	if (memory == MAPPED) {
		size_t size = granule();

		MUST(MemUnmap, with->stored, size);
		MUST(MemAddressFree, with->stored, size);
	} else {
		MUST(MemFree, with->stored);
	}
	MUST(MemHostUnregister, with->source);
	need(!munmap(with->source, SIZE), "munmap");
}

static void count_call(void *operands)
{
	((struct operands *)operands)->calls++;
}

/* How a graph differs from the executable's. */
enum change {
	NO_CHANGE,
	EXTRA_NODE,
	NODE_TYPE,
	EDGE_ORDER,
	PAGEABLE_SOURCE,
};

/* The kernel and the copy are roots. An empty node joins them, and the host node is last. */
static CUgraph graph_of(struct operands *with, enum change change)
{
	struct store_args args = { (uint8_t *)with->stored, 0, with->byte };
	void *params[] = { &(uint64_t){ 1 }, &args };
	CUDA_KERNEL_NODE_PARAMS kernel = { store_kernel(), 1, 1, 1, 1, 1, 1, 0, params };
	CUDA_MEMCPY3D copy = copy_params(
		with->copied, 0,
		change == PAGEABLE_SOURCE ? host_new(SIZE, with->byte) : with->source, SIZE);
	CUDA_HOST_NODE_PARAMS host = { count_call, with };
	CUgraphNode roots[2], join, last, extra;
	CUgraph graph = NULL;

	MUST(GraphCreate, &graph, 0);
	MUST(GraphAddKernelNode, &roots[change == EDGE_ORDER], graph, NULL, 0, &kernel);
	MUST(GraphAddMemcpyNode, &roots[change != EDGE_ORDER], graph, NULL, 0, &copy, context);
	MUST(GraphAddEmptyNode, &join, graph, roots, 2);
	if (change == NODE_TYPE)
		MUST(GraphAddEmptyNode, &last, graph, &join, 1);
	else
		MUST(GraphAddHostNode, &last, graph, &join, 1, &host);
	if (change == EXTRA_NODE)
		MUST(GraphAddEmptyNode, &extra, graph, &last, 1);
	return graph;
}

/* Sets up, and returns an executable on the old operands. Its graph has been destroyed. */
static CUgraphExec old_executable(int memory)
{
	CUgraphExec exec = NULL;
	CUgraph graph;

	setup_context();
	operands_make(&old, memory);
	operands_make(&new, memory);
	graph = graph_of(&old, NO_CHANGE);
	MUST(GraphInstantiateWithFlags, &exec, graph, 0);
	MUST(GraphDestroy, graph);
	return exec;
}

/* Destroys @graph. */
static bool answer_update(CUgraphExec exec, CUgraph graph)
{
	CUgraphExecUpdateResultInfo info = {};
	bool updated = answer_result("update", TRY(GraphExecUpdate, exec, graph, &info));

	if (!updated)
		answer("reason=%d", info.result);
	MUST(GraphDestroy, graph);
	return updated;
}

static void answer_operands(const char *whose, struct operands *with)
{
	answer("%s kernel=%s", whose, byte_name(device_byte(with->stored, 1)));
	answer("%s copy=%s", whose, byte_name(device_byte(with->copied, SIZE)));
	answer("%s host calls=%d", whose, with->calls);
}

static void answer_replay(CUgraphExec exec)
{
	if (!answer_result("launch", replay(exec)))
		return;
	answer_operands("old", &old);
	answer_operands("new", &new);
}

static void update_while_queued(int variant)
{
	CUgraphExec exec = old_executable(ALLOCATED);
	CUgraph graph = graph_of(&new, NO_CHANGE);

	must("cuLaunchKernel", store_launch(store_kernel(), 0, 0, DELAY_NS));
	MUST(GraphLaunch, exec, stream);
	answer_update(exec, graph);
	answer_result("earlier launch", TRY(StreamQuery, stream));
	answer_replay(exec);
}

static void update_after_free(int memory)
{
	CUgraphExec exec = old_executable(memory);

	must("the first launch", replay(exec));
	operands_free(&old, memory);
	if (answer_update(exec, graph_of(&new, NO_CHANGE)) && answer_result("launch", replay(exec)))
		answer_operands("new", &new);
}

static void update_mismatch(int change)
{
	CUgraphExec exec = old_executable(ALLOCATED);

	answer_update(exec, graph_of(&new, change));
	answer_replay(exec);
}

const struct question update_questions[] = {
	{ "update_refused/while_queued", update_while_queued },
	{ "update_refused/after_free", update_after_free, ALLOCATED },
	{ "update_refused/after_unmap", update_after_free, MAPPED },
	{ "update_mismatch/extra_node", update_mismatch, EXTRA_NODE },
	{ "update_mismatch/node_type", update_mismatch, NODE_TYPE },
	{ "update_mismatch/edge_order", update_mismatch, EDGE_ORDER },
	{ "update_mismatch/pageable", update_mismatch, PAGEABLE_SOURCE },
	{},
};
