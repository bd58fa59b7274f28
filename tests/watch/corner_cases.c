// SPDX-License-Identifier: GPL-2.0
/*
 * Programs of the driver API that "gmm watch" must not break or overlook. Each exits with 0 if its
 * calls succeed with the right bytes. watch_test.c says what is expected of them.
 */
#include <cuda.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "../kmod/util.h"
#include "api.h"

#define NOBODY 65534
#define CU(call) ((call) ? errx(CLIENT_CALL_FAILED, #call) : (void)0)

static CUcontext context;
static CUstream stream, other;
static CUdeviceptr device;
static atomic_bool released;

static char *registered(size_t size)
{
	char *host = map_private(NULL, size);

	CU(cuMemHostRegister(host, size, 0));
	return host;
}

static char *stale(void)
{
	return memset(map_private(registered(MIB), MIB), 9, MIB);
}

static void expect_new_bytes(void)
{
	char byte;

	CU(cuStreamSynchronize(stream) || cuMemcpyDtoH(&byte, device, 1));
	if (byte != 9)
		errx(CLIENT_WRONG_BYTES, "the device has %d", byte);
}

static void limit_memlock(void)
{
	MUST(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 * MIB, 8 * MIB }));
	become(NOBODY);
}

/* The double pins the range too. A third pin would exceed the limit. */
static void io_uring(void)
{
	struct iovec buffer;
	long ring;

	limit_memlock();
	buffer = (struct iovec){ registered(3 * MIB), 3 * MIB };
	ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){});
	CU(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1));
}

static void copy_during_capture(const char *host)
{
	CUresult result;
	CUgraph graph;

	CU(cuStreamBeginCapture(other, CU_STREAM_CAPTURE_MODE_RELAXED));
	result = cuMemcpyHtoDAsync(device, host, PAGE, stream);
	MUST(!cuStreamEndCapture(other, &graph));
	CU(result || cuStreamSynchronize(stream));
}

static void uncertain(void)
{
	char *host;

	limit_memlock();
	host = registered(2 * MIB);
	MUST(!madvise(host + MIB, PAGE, MADV_FREE));
	copy_during_capture(host);
}

static void capture(void)
{
	copy_during_capture(stale());
}

static void CUDA_CB wait_for_release(void *arg)
{
	MUST(EVENTUALLY(released));
}

static void *copy_and_release(void *host)
{
	usleep(300000);
	CU(cuCtxSetCurrent(context) || cuMemHostRegister(host, MIB, 0));
	released = true;
	return NULL;
}

/* The work that a repair waits for needs a call of another thread. */
static void threads(void)
{
	char *host = stale();
	pthread_t thread;

	MUST(!pthread_create(&thread, NULL, copy_and_release, map_private(NULL, MIB)));
	CU(cuLaunchHostFunc(stream, wait_for_release, NULL));
	CU(cuMemcpyHtoDAsync(device, host, PAGE, stream));
	MUST(!pthread_join(thread, NULL));
	expect_new_bytes();
}

static void allocation(void)
{
	void *host;

	MUST(!munmap(registered(MIB), MIB));
	CU(cuMemHostAlloc(&host, MIB, 0));
}

static void box(void)
{
	const CUDA_MEMCPY3D copy = { .srcMemoryType = CU_MEMORYTYPE_HOST,
				     .srcHost = stale() - 2 * PAGE,
				     .srcY = 2,
				     .srcPitch = PAGE,
				     .srcHeight = 3,
				     .dstMemoryType = CU_MEMORYTYPE_DEVICE,
				     .dstDevice = device,
				     .dstPitch = PAGE,
				     .dstHeight = 1,
				     .WidthInBytes = 64,
				     .Height = 1,
				     .Depth = 1 };

	CU(cuMemcpy3DAsync(&copy, stream));
	expect_new_bytes();
}

static CUgraph upload_of(const char *host)
{
	CUgraph graph;

	CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED) ||
	   cuMemcpyHtoDAsync(device, host, PAGE, stream) || cuStreamEndCapture(stream, &graph));
	return graph;
}

static void update(void)
{
	CUgraphExecUpdateResultInfo why;
	CUgraphExec executable;

	CU(cuGraphInstantiateWithFlags(&executable, upload_of(registered(MIB)), 0));
	CU(cuGraphExecUpdate(executable, upload_of(stale()), &why));
	CU(cuGraphLaunch(executable, stream));
	expect_new_bytes();
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = { { "io_uring", io_uring },	    { "uncertain", uncertain },
		      { "capture", capture },	    { "threads", threads },
		      { "allocation", allocation }, { "box", box },
		      { "update", update } };

	CU(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
	CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) ||
	   cuStreamCreate(&other, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&device, MIB));
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		if (!strcmp(cases[i].name, argv[1])) {
			cases[i].run();
			return 0;
		}
	}
	errx(1, "there is no case %s", argv[1]);
}
