/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Each switch has a probe, which returns whether the driver behaves as the switch describes. It
 * must return true under its own switch, and false by default and under all the others together.
 */

static bool probe_early_queries(void)
{
	const char *name;
	int version;

	return !cuDriverGetVersion(&version) && !cuGetErrorName(CUDA_ERROR_NO_DEVICE, &name);
}

static bool probe_reset_moves_context(void)
{
	CUcontext again;

	MUST(cuDevicePrimaryCtxReset(0));
	MUST(cuDevicePrimaryCtxRetain(&again, 0));
	MUST(cuStreamQuery(NULL) != (again == context ? 0 : CUDA_ERROR_CONTEXT_IS_DESTROYED));
	return again != context;
}

static bool probe_shared_pages(void)
{
	char *memory = map(NULL, SIZE);

	MUST(cuMemHostRegister(memory, 100, 0));
	MUST(cuMemHostRegister(memory + 99, 100, 0) != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
	return !cuMemHostRegister(memory + 100, 100, 0);
}

static bool probe_hole_os_error(void)
{
	char *memory = map(NULL, SIZE);

	munmap(memory + PAGE, PAGE);
	return cuMemHostRegister(memory, SIZE, 0) == CUDA_ERROR_OPERATING_SYSTEM;
}

/* Only the default configuration shows whether pinning works, and it is probed first. */
static void skip_unless_pins_work(void)
{
	if (!*(getenv("CUDA_DOUBLE") ?: "") && stats().unbound_registrations)
		_exit(KSFT_SKIP);
}

/* It is the kernel that refuses the pin, and only on some file systems. */
static bool probe_pin_files(void)
{
	int file = open(".", O_TMPFILE | O_RDWR, 0600);
	struct statfs system;
	void *memory;

	skip_unless_pins_work();
	if (file < 0 || fstatfs(file, &system) || system.f_type != EXT4_SUPER_MAGIC)
		_exit(KSFT_SKIP);
	MUST(ftruncate(file, SIZE));
	memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	return !cuMemHostRegister(memory, SIZE, 0);
}

static bool probe_copy_spans_registrations(void)
{
	char *memory = memset(map(NULL, SIZE), 6, SIZE);

	MUST(cuMemHostRegister(memory, PAGE, 0));
	MUST(!cuMemcpyHtoDAsync(device, memory, SIZE, stream));
	MUST(cuMemHostRegister(memory + PAGE, SIZE - PAGE, 0));
	return !cuMemcpyHtoDAsync(device, memory, SIZE, stream) && device_holds(6);
}

static bool probe_register_waits(void)
{
	char *memory = map(NULL, SIZE);
	bool waited;

	mark(stream, 0);
	MUST(cuMemHostRegister(memory, SIZE, 0));
	waited = pinned[0];
	mark(stream, 1);
	MUST(cuMemHostUnregister(memory));
	MUST(waited != !!pinned[1]);
	return waited;
}

static bool probe_registration_follows(void)
{
	skip_unless_pins_work();
	memset(map(pinned, SIZE), 2, SIZE);
	MUST(cuMemcpyHtoDAsync(device, pinned, SIZE, stream));
	return device_holds(2);
}

static bool probe_host_pointer(void)
{
	bool same = DEVICE_ATTRIBUTE(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);

	MUST(same != (alias_of(pinned) == (uintptr_t)pinned));
	MUST(add((uintptr_t)pinned, 4));
	MUST(same != !cuStreamSynchronize(stream));
	return same;
}

static bool probe_host_alloc_zeroed(void)
{
	return all(host_alloc(0), 0, SIZE);
}

static bool probe_pageable_waits(void)
{
	char *pageable = memset(map(NULL, SIZE), 1, SIZE);
	bool waited;

	mark(stream, 0);
	MUST(cuMemcpyHtoDAsync(device, pageable, SIZE, stream));
	waited = pinned[0];
	memset(pageable, 2, SIZE);
	MUST(!device_holds(waited ? 1 : 2));
	return waited;
}

static bool probe_free_waits(void)
{
	CUdeviceptr at = reserve(GRANULE), other;
	bool waited;

	map_new_memory(at, GRANULE);
	MUST(cuMemAlloc(&other, 1));
	mark(stream, 0);
	MUST(cuMemFree(other));
	waited = pinned[0];
	mark(stream, 1);
	MUST(cuMemUnmap(at, GRANULE));
	MUST(waited != !!pinned[1]);
	return waited;
}

static bool probe_remap_new_id(void)
{
	CUdeviceptr at = map_two_granules();
	uint64_t buffer = ATTRIBUTE(BUFFER_ID, at), block = ATTRIBUTE(MEMORY_BLOCK_ID, at);

	remap(at);
	MUST(block == ATTRIBUTE(MEMORY_BLOCK_ID, at));
	return buffer != ATTRIBUTE(BUFFER_ID, at);
}

static bool probe_host_buffer_id(void)
{
	return ATTRIBUTE(BUFFER_ID, (uintptr_t)pinned) != QUERY_FAILED;
}

static bool probe_plural_attributes(void)
{
	CUpointer_attribute which = CU_POINTER_ATTRIBUTE_MAPPING_SIZE;
	size_t size;

	return !cuPointerGetAttributes(1, &which, &(void *){ &size }, device) && size == SIZE;
}

static bool probe_wide_booleans(void)
{
	uint32_t managed = UINT32_MAX;

	MUST(cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, device));
	MUST(managed & 0xff);
	return !managed;
}

static bool probe_no_fixed_address(void)
{
	CUdeviceptr hint = reserve(GRANULE), at;

	MUST(cuMemAddressReserve(&at, GRANULE, 0, hint, 0));
	MUST(at == hint);
	MUST(cuMemAddressFree(hint, GRANULE));
	MUST(cuMemAddressReserve(&at, GRANULE, 0, hint, 0));
	return at != hint;
}

static bool probe_nodes_resolve_kernels(void)
{
	CUDA_KERNEL_NODE_PARAMS params = { NULL, 1, 1, 1, 1, 1, 1 };
	CUfunction function;
	CUlibrary library;
	CUgraphNode node;

	MUST(cuLibraryLoadData(&library, strict_kernels_image, NULL, NULL, 0, NULL, NULL, 0));
	MUST(cuLibraryGetKernel(&params.kern, library, "strict_nothing"));
	MUST(cuKernelGetFunction(&function, params.kern));
	MUST(cuGraphAddKernelNode(&node, new_graph(), NULL, 0, &params));
	MUST(cuGraphKernelNodeGetParams(node, &params));
	return params.func == function;
}

static CUresult add_memset_node(CUgraph graph)
{
	CUDA_MEMSET_NODE_PARAMS params = { device, 0, 0x0303, 2, SIZE / 2, 1 };
	CUgraphNode node;

	return cuGraphAddMemsetNode(&node, graph, NULL, 0, &params, context);
}

static bool probe_nodes_follow_remap(void)
{
	CUgraph graph = new_graph();
	CUgraphExec executable;

	device = map_two_granules();
	MUST(add_memset_node(graph));
	executable = instantiate(graph);
	MUST(replay(executable));
	remap(device);
	return !replay(executable) && device_holds(3);
}

static bool probe_nodes_one_mapping(void)
{
	bool refused;

	map_two_granules();
	refused = add_memset_node(new_graph());
	device_fill(0);
	MUST(cuStreamBeginCapture(stream, GLOBAL));
	MUST(refused != !!cuMemcpyDtoHAsync(pinned, device, SIZE, stream));
	return refused;
}

static bool probe_few_unsafe_calls(void)
{
	MUST(cuStreamBeginCapture(stream, GLOBAL));
	return !cuMemFree(device) && !end_capture(stream);
}

static bool probe_edge_data_each(void)
{
	CUgraph graph = new_graph();
	CUgraphNode first = add_node(graph, NULL), from[] = { first, first };
	CUgraphNode to[] = { add_node(graph, NULL), add_node(graph, NULL) };
	CUgraphEdgeData data[] = { { 1, 0, 1 }, {} };

	MUST(cuGraphAddDependencies_v2(graph, from, to, data, 2));
	MUST(cuGraphNodeGetDependencies_v2(to[1], from, data, &(size_t){ 1 }));
	return !data[0].type;
}

static bool probe_update_refused(void)
{
	CUgraphExec executable = instantiate(new_chain());
	CUresult result;

	move_to_new_memory();
	result = update(executable, new_chain());
	MUST(stats().exec_updates != !result);
	MUST(update_info.result !=
	     (result ? CU_GRAPH_EXEC_UPDATE_ERROR : CU_GRAPH_EXEC_UPDATE_SUCCESS));
	MUST(replay(executable));
	MUST(chain_ran(pinned) != !result);
	return result == CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
}

static void exit_if_pinned_readable(void)
{
	_exit(!host_can_read((uintptr_t)pinned));
}

static bool probe_host_alloc_inherited(void)
{
	pinned = host_alloc(0);
	return !in_child(exit_if_pinned_readable);
}

static int exported(CUmemGenericAllocationHandle handle)
{
	int fd;

	return cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
					    0) ?
		       -1 :
		       fd;
}

/*
 * Returns 0 if it is refused. An export's owner stands for its exporter, who is dead if that is 0.
 */
static CUmemGenericAllocationHandle imported_from(pid_t exporter)
{
	const CUmemAllocationProp properties = { CU_MEM_ALLOCATION_TYPE_PINNED,
						 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
						 { CU_MEM_LOCATION_TYPE_DEVICE } };
	CUmemGenericAllocationHandle handle;
	int fd;

	MUST(cuMemCreate(&handle, GRANULE, &properties, 0));
	fd = exported(handle);
	MUST(fcntl(fd, F_SETOWN, exporter));
	return cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd,
					      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) ?
		       0 :
		       handle;
}

static bool probe_export_outlives(void)
{
	return imported_from(0);
}

static bool probe_no_reexport(void)
{
	return exported(imported_from(getpid())) < 0;
}

static const struct {
	const char *name;
	bool (*probe)(void);
} switches[] = {
#define ROW(name, section, effect) { #name, probe_##name },
	CUDA_DOUBLE_SWITCHES(ROW)
#undef ROW
};

/* Distinct from the harness's own exit codes. */
enum {
	PROBE_FALSE = 10,
	PROBE_TRUE,
};

static bool (*probe)(void);

static void run_probe(void)
{
	if (probe != probe_early_queries)
		open_gpu();
	_exit(probe() ? PROBE_TRUE : PROBE_FALSE);
}

static int probe_in_child(bool (*probe_fn)(void), const char *settings)
{
	int status;

	probe = probe_fn;
	setenv("CUDA_DOUBLE", settings, 1);
	status = in_child(run_probe);
	return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static void try_switch(struct __test_metadata *_metadata, const char *name, bool (*probe_fn)(void))
{
	int by_default = probe_in_child(probe_fn, "");
	char others[1024] = "";

	if (by_default == KSFT_SKIP)
		SKIP(return, "this kernel, file system or memory lock limit cannot show it");
	for (size_t i = 0, used = 0; i < ARRAY_SIZE(switches); i++)
		if (switches[i].probe != probe_fn)
			used += snprintf(others + used, sizeof(others) - used, "%s,",
					 switches[i].name);
	EXPECT_EQ(PROBE_FALSE, by_default);
	EXPECT_EQ(PROBE_TRUE, probe_in_child(probe_fn, name));
	EXPECT_EQ(PROBE_FALSE, probe_in_child(probe_fn, others));
}

#define CASE(name, section, effect)                         \
	TEST(switch_##name)                                 \
	{                                                   \
		try_switch(_metadata, #name, probe_##name); \
	}
CUDA_DOUBLE_SWITCHES(CASE)
