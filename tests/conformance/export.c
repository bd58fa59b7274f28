// SPDX-License-Identifier: GPL-2.0
/* Questions about memory that one process exports as a file descriptor, and others import. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "setup.h"

#define AS_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

/* Sends @fd, or if that is -1 receives one. Returns it, or -1 if the other end has closed. */
static int pass_descriptor(int socket, int fd)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(int))];
	} control = { { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };

	memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
	if ((fd < 0 ? recvmsg(socket, &message, 0) : sendmsg(socket, &message, 0)) != 1)
		return -1;
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	return fd;
}

/* Stays until the other end closes the socket. */
static void export_memory(int socket)
{
	CUmemGenericAllocationHandle handle = 0;
	CUmemAllocationProp properties;
	CUdeviceptr at;
	size_t size;
	int fd = -1;

	setup_context();
	properties = physical_properties();
	if (!device_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
		cannot_ask("the device cannot export memory as a file descriptor");
	properties.requestedHandleTypes = AS_FD;
	size = granule();
	at = reservation_new(1);
	MUST(MemCreate, &handle, size, &properties, 0);
	physical_map(at, handle);
	device_fill(at, size, NEW);
	MUST(MemExportToShareableHandle, &fd, handle, AS_FD, 0);
	need(pass_descriptor(socket, fd) == fd && !read(socket, &fd, 1), "sendmsg");
}

enum {
	AFTER_DEATH,
	EXPORT_AGAIN
};

static void import_memory(int fd, int variant)
{
	CUmemGenericAllocationHandle handle = 0;
	CUdeviceptr at;

	setup_context();
	if (!answer_result("import",
			   TRY(MemImportFromShareableHandle, &handle, (void *)(intptr_t)fd, AS_FD)))
		return;
	at = reservation_new(1);
	physical_map(at, handle);
	answer("contents=%s", byte_name(device_byte(at, granule())));
	if (variant == EXPORT_AGAIN)
		answer_result("export", TRY(MemExportToShareableHandle, &fd, handle, AS_FD, 0));
}

/* This process only holds the descriptor: it calls CUDA once it is the importer. */
static void ask(int variant)
{
	int ends[2], fd, status = 0;
	pid_t exporter;

	need(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends), "socketpair");
	exporter = fork_child();
	if (!exporter) {
		close(ends[0]);
		export_memory(ends[1]);
		_exit(EXIT_SUCCESS);
	}
	close(ends[1]);
	fd = pass_descriptor(ends[0], -1);
	if (fd < 0 || variant == AFTER_DEATH) {
		close(ends[0]);
		need(waitpid(exporter, &status, 0) == exporter, "waitpid");
	}
	if (fd >= 0)
		import_memory(fd, variant);
	else
		answer("exporter=%s", describe_status(status));
}

const struct question export_questions[] = {
	{ "export_outlives", ask, AFTER_DEATH },
	{ "no_reexport", ask, EXPORT_AGAIN },
	{},
};
