// SPDX-License-Identifier: GPL-2.0
/*
 * Kernel launches. While a twin runs, the double handles its faults: one in memory that
 * its device may use opens that memory, and any other ends the twin with a sticky error.
 */
#include <limits.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "memory.h"
#include "work.h"

/* Programs, heaps, stacks and mappings lie above this; counts and sanitizers' shadows below. */
#define LOWEST_HOST_POINTER 0x500000000000ULL
/* No access through a pointer with this bit succeeds. */
#define POISON (1ULL << 55)

extern const struct twin *const twins_start[] __asm__("__start_twins");
extern const struct twin *const twins_stop[] __asm__("__stop_twins");

/* Twins are compiled to trap on a misaligned access, which raises one of the last two. */
static const int fault_signals[] = { SIGSEGV, SIGBUS, SIGILL, SIGTRAP };
static struct sigaction client_actions[ARRAY_SIZE(fault_signals)];
static _Thread_local sigjmp_buf *twin_exit __attribute__((tls_model("initial-exec")));

static CUdevice twin_device;
static uintptr_t last_fault;

/* A second fault at one address is a write to memory that has opened only for reading. */
static bool fault_resolve(uintptr_t address)
{
	bool again = address == last_fault;

	last_fault = address;
	return !again && memory_open(address, 1, twin_device, false);
}

static void restore_client_actions(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(fault_signals); i++)
		sigaction(fault_signals[i], &client_actions[i], NULL);
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
	/* Another thread has crashed. It faults again, and its own handler hears of it. */
	if (!twin_exit)
		restore_client_actions();
	else if (signal == SIGILL || signal == SIGTRAP)
		siglongjmp(*twin_exit, CUDA_ERROR_MISALIGNED_ADDRESS);
	else if (!fault_resolve((uintptr_t)info->si_addr))
		siglongjmp(*twin_exit, CUDA_ERROR_ILLEGAL_ADDRESS);
}

/*
 * A twin could follow a host pointer, and a GPU can follow only those that the driver gave it.
 * Only the top of any other is spoiled, so that a 32-bit field followed by pointer-like
 * padding keeps its value.
 */
static void translate_host_pointers(struct op *op)
{
	for (size_t i = 0; i < op->words; i++) {
		void *page = (void *)align_down(op->args[i], page_size());
		uintptr_t host = registration_unalias(op->args[i]);
		unsigned char resident;

		if (host)
			op->args[i] = host;
		else if (op->args[i] >= LOWEST_HOST_POINTER && !memory_is_device(op->args[i]) &&
			 !mincore(page, 1, &resident))
			op->args[i] |= POISON;
	}
}

static CUresult run_twin(const struct op *op, sigjmp_buf *exit)
{
	const struct launch *launch = &op->launch;

	switch (sigsetjmp(*exit, 0)) {
	case 0:
		launch->twin->run(launch->grid, launch->block, launch->count, op->args);
		return CUDA_SUCCESS;
	case CUDA_ERROR_MISALIGNED_ADDRESS:
		return CUDA_ERROR_MISALIGNED_ADDRESS;
	default:
		return CUDA_ERROR_ILLEGAL_ADDRESS;
	}
}

CUresult launch_run(struct op *op)
{
	struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO };
	sigset_t faults, client_mask;
	sigjmp_buf exit;
	CUresult result;

	counters.kernel_launches++;
	translate_host_pointers(op);
	sigemptyset(&faults);
	for (size_t i = 0; i < ARRAY_SIZE(fault_signals); i++) {
		sigaddset(&faults, fault_signals[i]);
		sigaction(fault_signals[i], &action, &client_actions[i]);
	}
	pthread_sigmask(SIG_UNBLOCK, &faults, &client_mask);

	twin_device = op->launch.context->device;
	last_fault = 0;
	twin_exit = &exit;
	result = run_twin(op, &exit);
	twin_exit = NULL;

	pthread_sigmask(SIG_SETMASK, &client_mask, NULL);
	restore_client_actions();
	memory_close();
	return result;
}

static const struct twin *twin_of(const struct function *function)
{
	for (const struct twin *const *at = twins_start; at < twins_stop; at++) {
		if (strcmp((*at)->name, function->name) != 0)
			continue;
		if (function->param_count != 2 || function->params[0].size != sizeof(uint64_t) ||
		    function->params[1].size != (*at)->args_size)
			die("kernel %s: the image and the twin take different arguments",
			    function->name);
		return *at;
	}
	die("kernel %s has no twin; define it in a file that tests/double/build.mk lists",
	    function->name);
}

static bool dim_fits(struct twin_dim dim, unsigned int x, unsigned int y, unsigned int z)
{
	return dim.x && dim.y && dim.z && dim.x <= x && dim.y <= y && dim.z <= z;
}

/* Finds a twin's two arguments in the buffer that @extra names, which must be of their size. */
static bool unpack(void *const *extra, const struct param *params, void **each)
{
	const size_t *size = NULL;
	char *buffer = NULL;

	for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
		if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
			buffer = extra[1];
		else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
			size = extra[1];
		else
			return false;
	}
	if (!buffer || !size || *size != params[1].offset + params[1].size)
		return false;
	each[0] = buffer + params[0].offset;
	each[1] = buffer + params[1].offset;
	return true;
}

CUresult launch_from_params(const CUDA_KERNEL_NODE_PARAMS *params, struct op **out)
{
	struct op model = { .kind = OP_LAUNCH };
	const struct function *function;
	struct twin_dim grid, block;
	const struct twin *twin;
	void *unpacked[2], **each;

	if (!params)
		return CUDA_ERROR_INVALID_VALUE;
	grid = (struct twin_dim){ params->gridDimX, params->gridDimY, params->gridDimZ };
	block = (struct twin_dim){ params->blockDimX, params->blockDimY, params->blockDimZ };
	function = function_get(params->func);
	if (!function)
		return CUDA_ERROR_INVALID_HANDLE;
	if (!dim_fits(grid, INT_MAX, MAX_GRID_YZ, MAX_GRID_YZ) ||
	    !dim_fits(block, MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, MAX_BLOCK_Z) ||
	    block.x * block.y * block.z > MAX_BLOCK_THREADS ||
	    params->sharedMemBytes > MAX_SHARED_BYTES)
		return CUDA_ERROR_INVALID_VALUE;
	if (!params->extra == !params->kernelParams)
		return CUDA_ERROR_INVALID_VALUE;

	twin = twin_of(function);
	if (params->extra && !unpack(params->extra, function->params, unpacked))
		return CUDA_ERROR_INVALID_VALUE;
	each = params->extra ? unpacked : params->kernelParams;
	model.launch = (struct launch){
		.twin = twin,
		.module = function->module,
		.context = function->context,
		.grid = grid,
		.block = block,
		.function = params->func,
		.shared_bytes = params->sharedMemBytes,
		.packed = params->extra,
	};
	memcpy(&model.launch.count, each[0], sizeof(model.launch.count));
	*out = op_new(&model, align_up(twin->args_size, sizeof(uint64_t)) / sizeof(uint64_t));
	memcpy((*out)->args, each[1], twin->args_size);
	return CUDA_SUCCESS;
}

static CUresult launch_kernel(const CUDA_KERNEL_NODE_PARAMS *params, CUstream handle)
{
	const struct function *function = function_get(params->func);
	struct stream *stream;
	CUresult result = stream_use(handle, &stream);
	struct op *op;

	if (result)
		return result;
	if (!function || function->context != stream->context ||
	    function->context != context_current())
		return CUDA_ERROR_INVALID_HANDLE;
	return launch_from_params(params, &op) ?: stream_submit(stream, op);
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
			unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
			unsigned int blockDimZ, unsigned int sharedMemBytes, CUstream hStream,
			void **kernelParams, void **extra)
{
	const CUDA_KERNEL_NODE_PARAMS params = {
		.func = f,
		.gridDimX = gridDimX,
		.gridDimY = gridDimY,
		.gridDimZ = gridDimZ,
		.blockDimX = blockDimX,
		.blockDimY = blockDimY,
		.blockDimZ = blockDimZ,
		.sharedMemBytes = sharedMemBytes,
		.kernelParams = kernelParams,
		.extra = extra,
	};

	return CALL(NEED_CONTEXT, launch_kernel(&params, hStream));
}
