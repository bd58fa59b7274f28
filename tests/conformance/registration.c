// SPDX-License-Identifier: GPL-2.0
/* Questions about registering host memory. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "setup.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

/* With host page tables nothing is pinned, and most answers below are different. */
static void registration_support(int variant)
{
	setup_context();
	answer("supported=%d", device_attribute(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED));
	answer("read-only=%d",
	       device_attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED));
	answer("host page tables=%d",
	       device_attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES));
}

static void shared_pages(int variant)
{
	size_t page = page_size();
	char *host;

	setup_context();
	host = host_new(3 * page, OLD);
	MUST(MemHostRegister, host, page + 64, 0);
	if (!answer_result("second", TRY(MemHostRegister, host + page + 128, page, 0)))
		return;
	answer_result("unregister first", TRY(MemHostUnregister, host));
	answer_upload("copy from second", host + page + 128, page);
}

enum {
	NULL_ADDRESS,
	EMPTY,
	HOLE,
	NO_ACCESS
};

static void register_nothing(int what)
{
	size_t page = page_size();
	char *host;

	setup_context();
	host = host_new(3 * page, OLD);
	/* One page is too small a hole for the driver's own mappings to be likely to fill it. */
	if (what == HOLE)
		need(!munmap(host + page, page), "munmap");
	if (what == NO_ACCESS)
		need(!mprotect(host + page, page, PROT_NONE), "mprotect");
	answer_result("register", TRY(MemHostRegister, what == NULL_ADDRESS ? NULL : host,
				      what == EMPTY ? 0 : 3 * page, 0));
}

enum {
	PLAIN,
	HUGE_PAGES,
	TMPFS,
	HUGETLB,
	SHARED_FILE,
	PRIVATE_FILE,
	DAX
};

static int dax_file(size_t size)
{
	int fd = disk_file(size, OLD);
	struct statx status;

	if (statx(fd, "", AT_EMPTY_PATH, 0, &status) || !(status.stx_attributes & STATX_ATTR_DAX))
		cannot_ask("TMPDIR is not on a DAX file system");
	return fd;
}

static char *map_kind(int kind, size_t size, int *fd)
{
	int flags = kind == PRIVATE_FILE ? MAP_PRIVATE : MAP_SHARED;
	char *host;

	switch (kind) {
	case PLAIN:
		return host_new(size, OLD);
	case HUGE_PAGES:
		host = host_new(2 * size, OLD);
		host += -(uintptr_t)host % size;
		/* Emptied, so that the next touch can take a huge page. */
		need(!madvise(host, size, MADV_DONTNEED), "madvise");
		if (madvise(host, size, MADV_HUGEPAGE) || madvise(host, size, MADV_DONTFORK))
			cannot_ask("the kernel refuses MADV_HUGEPAGE or MADV_DONTFORK");
		return memset(host, OLD, size);
	case HUGETLB:
		host = mmap(NULL, size, READ_WRITE, ANONYMOUS | MAP_HUGETLB, -1, 0);
		if (host == MAP_FAILED)
			cannot_ask("no hugetlb page is free; see vm.nr_hugepages");
		return memset(host, OLD, size);
	case TMPFS:
		*fd = memfd_create("conformance", 0);
		need(*fd >= 0, "memfd_create");
		need(write(*fd, host_new(size, OLD), size) == (ssize_t)size, "write");
		break;
	default:
		*fd = kind == DAX ? dax_file(size) : disk_file(size, OLD);
	}
	host = mmap(NULL, size, READ_WRITE, flags, *fd, 0);
	need(host != MAP_FAILED, "mmap");
	return host;
}

static void register_kind(int kind)
{
	size_t size = 2 * MIB;
	int fd = -1;
	char *host;

	setup_context();
	host = map_kind(kind, size, &fd);
	if (!answer_result("register", TRY(MemHostRegister, host, size, 0)))
		return;
	answer_upload("copy", host, size);
	if (kind != PRIVATE_FILE)
		return;
	/* A private mapping shows the file's changes only in pages that have not been copied. */
	need(pwrite(fd, host_new(size, NEW), size, 0) == (ssize_t)size, "pwrite");
	answer("pages copied=%s", host_byte(host, size) == OLD ? "yes" : "no");
}

static void copy_spans_registrations(int variant)
{
	char *host;

	setup_context();
	host = host_new(2 * MIB, OLD);
	MUST(MemHostRegister, host, MIB, 0);
	MUST(MemHostRegister, host + MIB, MIB, 0);
	answer_upload("copy", host, 2 * MIB);
}

/* A neighbour has no byte in the registration, only a page in common with it. */
static void copy_beside_registration(int variant)
{
	size_t page = page_size();
	char *host;

	setup_context();
	host = host_new(5 * page, OLD);
	MUST(MemHostRegister, host + page + page / 2, 2 * page, 0);
	answer_upload("neighbour on its page", host + page, page / 4);
	answer_upload("neighbour reaching its page", host, page + page / 4);
	answer_upload("neighbour leaving its page", host + 4 * page - page / 4, page);
	answer_upload("starting inside", host + 3 * page, 2 * page);
	answer_upload("ending inside", host, 2 * page);
}

enum {
	MUNMAP,
	DONTNEED,
	MREMAP,
	FIXED
};

static void replace_pages(int how, char *host, size_t size)
{
	char *elsewhere = host_new(size, BLANK), *again;

	if (how == DONTNEED) {
		need(!madvise(host, size, MADV_DONTNEED), "madvise");
		return;
	}
	if (how == MUNMAP)
		need(!munmap(host, size), "munmap");
	if (how == MREMAP)
		need(mremap(host, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) ==
			     elsewhere,
		     "mremap");
	/* One of the driver's threads may have taken the hole, and must not lose it. */
	again = mmap(host, size, READ_WRITE,
		     ANONYMOUS | (how == FIXED ? MAP_FIXED : MAP_FIXED_NOREPLACE), -1, 0);
	need(again == host, "mmap at the old address");
}

/* A driver may make a small copy with the CPU, which would see other pages than DMA does. */
static void registration_follows(int how)
{
	char *host;

	setup_context();
	host = registered_new(MIB, OLD);
	replace_pages(how, host, MIB);
	memset(host, NEW, MIB);
	answer_upload("copy", host, MIB);
	answer_upload("small copy", host, 64);
	answer_result("register again", TRY(MemHostRegister, host, MIB, 0));
	answer_result("unregister", TRY(MemHostUnregister, host));
}

static void host_pointer(int variant)
{
	CUdeviceptr alias = 0;
	CUresult result;
	char *host;

	setup_context();
	host = host_new(MIB, OLD);
	MUST(MemHostRegister, host, MIB, CU_MEMHOSTREGISTER_DEVICEMAP);
	answer("attribute=%d",
	       device_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM));
	MUST(MemHostGetDevicePointer, &alias, host, 0);
	answer("alias=%s", alias == (uintptr_t)host ? "same" : "different");
	result = store_launch(store_kernel(), alias, NEW, 0);
	if (answer_result("kernel", result ?: TRY(StreamSynchronize, stream)))
		answer("host sees=%s", byte_name(*host));
}

const struct question registration_questions[] = {
	{ "registration_support", registration_support },
	{ "shared_pages", shared_pages },
	{ "register_nothing/null", register_nothing, NULL_ADDRESS },
	{ "register_nothing/empty", register_nothing, EMPTY },
	{ "hole_os_error/unmapped", register_nothing, HOLE },
	{ "hole_os_error/no_access", register_nothing, NO_ACCESS },
	{ "register_kind/anonymous", register_kind, PLAIN },
	{ "register_kind/huge_dontfork", register_kind, HUGE_PAGES },
	{ "register_kind/tmpfs", register_kind, TMPFS },
	{ "register_kind/hugetlb", register_kind, HUGETLB },
	{ "register_kind/private_file", register_kind, PRIVATE_FILE },
	{ "register_kind/dax", register_kind, DAX },
	{ "pin_files", register_kind, SHARED_FILE },
	{ "copy_spans_registrations", copy_spans_registrations },
	{ "copy_beside_registration", copy_beside_registration },
	{ "registration_follows/munmap", registration_follows, MUNMAP },
	{ "registration_follows/dontneed", registration_follows, DONTNEED },
	{ "registration_follows/mremap", registration_follows, MREMAP },
	{ "registration_follows/map_fixed", registration_follows, FIXED },
	{ "host_pointer", host_pointer },
	{},
};
