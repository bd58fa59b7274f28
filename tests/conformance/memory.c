// SPDX-License-Identifier: GPL-2.0
/* Questions about the driver's own memory: its contents, its identity and its addresses. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "setup.h"

/* A small block is more likely to be recycled inside the driver. */
static void host_alloc_zeroed(int size)
{
	void *host = NULL;

	setup_context();
	for (int round = 0; round < 2; round++) {
		MUST(MemHostAlloc, &host, size, 0);
		answer("%s=%s", round ? "after a free" : "first",
		       host_byte(host, size) ? "not zeros" : "zeros");
		memset(host, OLD, size);
		MUST(MemFreeHost, host);
	}
}

static void host_alloc_direct_io(int variant)
{
	int fd = disk_file(MIB, NEW);
	size_t page = page_size();
	void *host = NULL;
	char *aligned;

	if (fsync(fd) || fcntl(fd, F_SETFL, O_DIRECT) ||
	    pread(fd, host_new(MIB, OLD), MIB, 0) != MIB)
		cannot_ask("TMPDIR's file system has no O_DIRECT");
	setup_context();
	MUST(MemHostAlloc, &host, MIB + page, 0);
	aligned = memset((char *)host + -(uintptr_t)host % page, OLD, MIB);
	if (pread(fd, aligned, MIB, 0) < 0)
		answer("read=%s", strerrorname_np(errno));
	else
		answer("read=%s", byte_name(host_byte(aligned, MIB)));
}

struct id {
	CUresult result;
	unsigned long long value;
};

static struct id id_of(CUpointer_attribute attribute, CUdeviceptr address)
{
	struct id id = {};

	id.result = TRY(PointerGetAttribute, &id.value, attribute, address);
	return id;
}

static void answer_change(const char *what, struct id before, struct id after)
{
	if (before.result || after.result)
		answer_result(what, before.result ?: after.result);
	else if (!before.value || !after.value)
		answer("%s=zero", what);
	else
		answer("%s=%s", what, before.value == after.value ? "same" : "new");
}

static void remap_new_id(int attribute)
{
	CUmemGenericAllocationHandle handles[2];
	struct id before, after;
	CUdeviceptr base;
	size_t size;

	setup_context();
	size = granule();
	base = reservation_new(1);
	handles[0] = physical_new();
	handles[1] = physical_new();
	physical_map(base, handles[0]);
	after = id_of(attribute, base);
	for (int i = 0; i < 2; i++) {
		before = after;
		MUST(MemUnmap, base, size);
		physical_map(base, handles[i]);
		after = id_of(attribute, base);
		answer_change(i ? "other memory" : "same memory", before, after);
	}
}

static void host_buffer_id(int variant)
{
	struct id first;
	char *host;

	setup_context();
	host = registered_new(MIB, OLD);
	first = id_of(CU_POINTER_ATTRIBUTE_BUFFER_ID, (uintptr_t)host);
	answer_change("at its end", first,
		      id_of(CU_POINTER_ATTRIBUTE_BUFFER_ID, (uintptr_t)host + MIB - 1));
	MUST(MemHostUnregister, host);
	MUST(MemHostRegister, host, MIB, 0);
	answer_change("registered again", first,
		      id_of(CU_POINTER_ATTRIBUTE_BUFFER_ID, (uintptr_t)host));
}

struct attribute {
	const char *name;
	CUpointer_attribute attribute;
};

#define ATTRIBUTE(name)                            \
	{                                          \
#name, CU_POINTER_ATTRIBUTE_##name \
	}

static void plural_attributes(int variant)
{
	static const struct attribute omitted[] = {
		ATTRIBUTE(MEMORY_BLOCK_ID),
		ATTRIBUTE(MAPPING_BASE_ADDR),
		ATTRIBUTE(MAPPING_SIZE),
		ATTRIBUTE(ACCESS_FLAGS),
	};
	CUdeviceptr memory;

	setup_context();
	memory = device_new(2 * MIB, OLD);
	for (size_t i = 0; i < ARRAY_SIZE(omitted); i++) {
		CUpointer_attribute attribute = omitted[i].attribute;
		struct id single = id_of(attribute, memory), plural = {};
		void *slot = &plural.value;

		plural.result = TRY(PointerGetAttributes, 1, &attribute, &slot, memory);
		if (plural.result)
			answer_result(omitted[i].name, plural.result);
		else
			answer("%s=%s", omitted[i].name,
			       !single.result && single.value == plural.value ? "ok" : "differs");
	}
}

/* A boolean has no byte that is 0xff. */
static void answer_width(const char *name, CUresult result, const uint8_t *slot, size_t size)
{
	while (size && slot[size - 1] == 0xff)
		size--;
	if (result)
		answer_result(name, result);
	else
		answer("%s=%zu", name, size);
}

static void wide_booleans(int plural)
{
	static const struct attribute booleans[] = {
		ATTRIBUTE(SYNC_MEMOPS),
		ATTRIBUTE(IS_MANAGED),
		ATTRIBUTE(MAPPED),
		ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE),
	};
	CUdeviceptr memory;

	setup_context();
	memory = device_new(2 * MIB, OLD);
	for (size_t i = 0; i < ARRAY_SIZE(booleans); i++) {
		CUpointer_attribute attribute = booleans[i].attribute;
		uint64_t bytes[2] = { UINT64_MAX, UINT64_MAX };
		void *slot = bytes;
		CUresult result = plural ? TRY(PointerGetAttributes, 1, &attribute, &slot, memory) :
					   TRY(PointerGetAttribute, slot, attribute, memory);

		answer_width(booleans[i].name, result, slot, sizeof(bytes));
	}
}

static void granularity(int variant)
{
	CUmemAllocationProp properties;
	size_t size = 0;

	setup_context();
	answer("minimum=%zu KiB", granule() >> 10);
	properties = physical_properties();
	MUST(MemGetAllocationGranularity, &size, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
	answer("recommended=%zu KiB", size >> 10);
}

/* Whether the CPU's range is free. Before Linux 4.17 the flag is ignored and @at is a hint. */
static bool is_free(CUdeviceptr at, size_t size)
{
	void *got = mmap((void *)at, size, PROT_NONE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);

	if (got != MAP_FAILED)
		munmap(got, size);
	return got == (void *)at;
}

static void answer_hint(const char *what, CUdeviceptr hint, size_t size)
{
	CUdeviceptr base = 0;
	CUresult result = TRY(MemAddressReserve, &base, size, 0, hint, 0);

	answer("%s=%s", what, result ? result_name(result) : base == hint ? "honoured" : "moved");
	if (!result)
		MUST(MemAddressFree, base, size);
}

/* Each case is a new process, so two equal answers show that a base is stable across runs. */
static void no_fixed_address(int tebibytes)
{
	CUdeviceptr hint = (CUdeviceptr)tebibytes << 40;
	size_t size;

	setup_context();
	size = 512 * granule();
	if (!is_free(hint, size))
		cannot_ask("this process has something at that address");
	answer_hint("first", hint, size);
	answer_hint("after a free", hint, size);
}

static void reservation_takes_cpu_range(int variant)
{
	uintptr_t taken;
	size_t size;

	setup_context();
	size = granule();
	answer("its range on the CPU=%s", is_free(reservation_new(1), size) ? "free" : "taken");
	taken = (uintptr_t)host_new(2 * size, OLD);
	answer_hint("hint at a CPU mapping", taken + -taken % size, size);
}

static CUdeviceptr variable_in(CUmodule module)
{
	CUdeviceptr address = 0;
	size_t size = 0;

	MUST(ModuleGetGlobal, &address, &size, module, "variable");
	return address;
}

static void reload_resets_variables(int variant)
{
	CUdeviceptr first, again;
	CUmodule module;
	int initial;

	setup_context();
	module = module_new(variable_image);
	first = variable_in(module);
	initial = device_byte(first, 1);
	device_fill(first, 1, OLD);
	MUST(ModuleUnload, module);
	again = variable_in(module_new(variable_image));
	answer("address=%s", again == first ? "same" : "new");
	answer("value=%s", device_byte(again, 1) == initial ? "initial" : "not initial");
}

const struct question memory_questions[] = {
	{ "host_alloc_zeroed/small", host_alloc_zeroed, 4096 },
	{ "host_alloc_zeroed/large", host_alloc_zeroed, 4 * MIB },
	{ "host_alloc_direct_io", host_alloc_direct_io },
	{ "remap_new_id/buffer_id", remap_new_id, CU_POINTER_ATTRIBUTE_BUFFER_ID },
	{ "remap_new_id/memory_block_id", remap_new_id, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID },
	{ "host_buffer_id", host_buffer_id },
	{ "plural_attributes", plural_attributes },
	{ "wide_booleans/cuPointerGetAttribute", wide_booleans, false },
	{ "wide_booleans/cuPointerGetAttributes", wide_booleans, true },
	{ "granularity", granularity },
	{ "no_fixed_address/0x200000000000", no_fixed_address, 0x20 },
	{ "no_fixed_address/0x500000000000", no_fixed_address, 0x50 },
	{ "no_fixed_address/0x500000000000_again", no_fixed_address, 0x50 },
	{ "reservation_takes_cpu_range", reservation_takes_cpu_range },
	{ "reload_resets_variables", reload_resets_variables },
	{ "cupti_replays_loads", .why_not = "it is a question for CUPTI, not for the driver" },
	{},
};
