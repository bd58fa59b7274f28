// SPDX-License-Identifier: GPL-2.0
/*
 * Running a kernel. While a twin runs, the double handles its faults: one in memory that
 * its device may use opens that memory, and any other ends the twin with a sticky error.
 */
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include "memory.h"
#include "work.h"

/* Programs, heaps, stacks and mappings lie above this; counts and sanitizers' shadows below. */
#define LOWEST_HOST_POINTER 0x500000000000ULL
/* No access through a pointer with this bit succeeds. */
#define POISON (1ULL << 55)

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
		else if (op->args[i] >= LOWEST_HOST_POINTER && op->args[i] < POISON &&
			 !memory_is_device(op->args[i]) && !mincore(page, 1, &resident))
			op->args[i] |= POISON;
	}
}

static CUresult run_twin(const struct op *op, sigjmp_buf *exit)
{
	const struct launch *launch = &op->launch;

	switch (sigsetjmp(*exit, 0)) {
	case 0:
		launch->twin->run(launch->grid, launch->block, op->args,
				  launch->function->kernel->params);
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
	if (!op->launch.twin)
		return CUDA_SUCCESS;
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
