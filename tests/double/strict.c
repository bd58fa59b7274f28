// SPDX-License-Identifier: GPL-2.0
/*
 * Tests each of the double's strict behaviours. The harness needs a single translation unit, so the
 * cases are included from cases/.
 */
#include <cuda.h>
#include <fatbinary_section.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <time.h>

#include <kselftest_harness.h>

#include "double.h"
#include "strict_kernels.h"
#include "switches.h"

#define MIB (1UL << 20)
#define PAGE ((size_t)getpagesize())
#define SIZE (4 * PAGE)

/* For steps that only prepare a case. It works in helpers, threads and children too. */
#define MUST(call) must(call, #call, __FILE__, __LINE__)

#define EXPECT_INVALID(call) EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, call)
#define EXPECT_ERROR(error, call) EXPECT_EQ(CUDA_ERROR_##error, call)

extern const char strict_kernels_image[], strict_kernels_image_end[];

/* Set by open_gpu(). Each case runs in a process of its own. */
static CUcontext context;
static CUstream stream;
static CUmodule module;
static CUdeviceptr device; /* SIZE bytes */
static char *pinned; /* SIZE bytes */

static void must(int result, const char *call, const char *file, int line)
{
	if (!result)
		return;
	fprintf(stderr, "# %s:%d: %s returned %d\n", file, line, call, result);
	_exit(KSFT_FAIL);
}

static struct cuda_double_stats stats(void)
{
	struct cuda_double_stats now;

	cuda_double_stats(&now);
	return now;
}

/* Maps new anonymous pages, at @address unless it is NULL. */
static char *map(void *address, size_t size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
	char *memory = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);

	MUST(memory == MAP_FAILED);
	return memory;
}

static bool all(const char *bytes, char value, size_t size)
{
	return bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1);
}

static CUstream new_stream(unsigned int flags)
{
	CUstream made;

	MUST(cuStreamCreate(&made, flags));
	return made;
}

static CUevent record(CUstream on)
{
	CUevent event;

	MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
	MUST(cuEventRecord(event, on));
	return event;
}

static void open_gpu(void)
{
	MUST(cuInit(0));
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	MUST(cuCtxPushCurrent(context));
	MUST(cuModuleLoadData(&module, strict_kernels_image));
	MUST(cuMemAlloc(&device, SIZE));
	stream = new_stream(CU_STREAM_NON_BLOCKING);
	pinned = map(NULL, SIZE);
	MUST(cuMemHostRegister(pinned, SIZE, 0));
}

/* Like open_gpu(), with CUDA_DOUBLE set to @settings. */
static void open_gpu_with(const char *settings)
{
	MUST(setenv("CUDA_DOUBLE", settings, 1));
	open_gpu();
}

static void device_fill(char value)
{
	char *bytes = memset(map(NULL, SIZE), value, SIZE);

	MUST(cuMemcpyHtoDAsync(device, bytes, SIZE, stream));
	MUST(cuStreamSynchronize(stream));
	munmap(bytes, SIZE);
}

static bool device_holds(char value)
{
	char *bytes = map(NULL, SIZE);
	bool holds;

	MUST(cuMemcpyDtoHAsync(bytes, device, SIZE, stream));
	MUST(cuStreamSynchronize(stream));
	holds = all(bytes, value, SIZE);
	munmap(bytes, SIZE);
	return holds;
}

static CUfunction kernel(const char *name)
{
	CUfunction function;

	MUST(cuModuleGetFunction(&function, module, name));
	return function;
}

/* The arguments go out of scope when this returns, long before the kernel runs. */
static CUresult launch(const char *name, CUdeviceptr x, uint64_t count, unsigned int blocks,
		       unsigned int threads)
{
	struct add_args args = { (uint32_t *)x, 0x01010101 };
	void *params[] = { &count, &args };

	return cuLaunchKernel(kernel(name), blocks, 1, 1, threads, 1, 1, 0, stream, params, NULL);
}

/* Adds one to each of the bytes. */
static CUresult add(CUdeviceptr x, size_t bytes)
{
	return launch("strict_add", x, bytes / sizeof(uint32_t), 3, 32);
}

static void in_thread(void *(*function)(void *), void *data)
{
	pthread_t thread;

	MUST(pthread_create(&thread, NULL, function, data));
	MUST(pthread_join(thread, NULL));
}

/* Returns the child's wait status. */
static int in_child(void (*function)(void))
{
	pid_t child;
	int status;

	fflush(NULL);
	child = fork();
	MUST(child < 0);
	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){});
		function();
		_exit(0);
	}
	MUST(waitpid(child, &status, 0) != child);
	return status;
}

/* Whether @misuse, in a process with an open GPU, aborts with @text in its message. */
static bool aborts(void (*misuse)(void), const char *text)
{
	char message[512] = {};
	int log = memfd_create("stderr", 0), status;
	pid_t child = fork();

	MUST(log < 0 || child < 0);
	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){});
		dup2(log, STDERR_FILENO);
		open_gpu();
		misuse();
		_exit(0);
	}
	MUST(waitpid(child, &status, 0) != child);
	MUST(pread(log, message, sizeof(message) - 1, 0) < 0);
	close(log);
	return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT && strstr(message, text);
}

/* Each case configures the double itself, whatever the rest of the suite is running under. */
__attribute__((constructor)) static void clear_settings(void)
{
	unsetenv("CUDA_DOUBLE");
}

FIXTURE(gpu){};

FIXTURE_SETUP(gpu)
{
	open_gpu();
}

FIXTURE_TEARDOWN(gpu)
{
	MUST(cuDevicePrimaryCtxRelease(0));
}

#include "cases/init.h"
#include "cases/memory.h"
#include "cases/registration.h"
#include "cases/streams.h"
#include "cases/kernels.h"
#include "cases/graphs.h"
#include "cases/virtual.h"
#include "cases/pointers.h"
#include "cases/contexts.h"
#include "cases/capture.h"
#include "cases/inspection.h"
#include "cases/updates.h"
#include "cases/copies.h"
#include "cases/libraries.h"
#include "cases/attributes.h"
#include "cases/edges.h"
#include "cases/nodes.h"
#include "cases/settings.h"
#include "cases/switches.h"

TEST_HARNESS_MAIN
