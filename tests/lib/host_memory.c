// SPDX-License-Identifier: GPL-2.0
/* Mapping and probing host memory, and limiting how much of it may be pinned. */
#include <stdatomic.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <linux/capability.h>

#include "support.h"

/* Through a pipe, since not every kernel has process_vm_readv(). */
bool is_readable(const void *addr)
{
	bool readable;
	int fds[2];

	must_syscall(!pipe(fds), "pipe");
	readable = syscall(SYS_write, fds[1], addr, 1L) == 1;
	close(fds[0]);
	close(fds[1]);
	return readable;
}

/* Returns an address far from the libraries, since the kernel fills the gaps near them first. */
static void *isolated_address(size_t bytes)
{
	static _Atomic uintptr_t taken;
	uintptr_t page = getpagesize(), span = (bytes / page + 2) * page;

	return (void *)(getauxval(AT_BASE) - (128ULL << 30) + atomic_fetch_add(&taken, span));
}

void *map(void *at, size_t bytes)
{
	void *addr = mmap(at ? at : isolated_address(bytes), bytes, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	must_syscall(addr != MAP_FAILED, "mmap");
	return addr;
}

void limit_pins(size_t bytes)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct caps[_LINUX_CAPABILITY_U32S_3] = {};

	must_syscall(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ bytes, bytes }), "setrlimit");
	must_syscall(!syscall(SYS_capget, &header, caps), "capget");
	caps[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
	must_syscall(!syscall(SYS_capset, &header, caps), "capset");
}
