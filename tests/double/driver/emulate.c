// SPDX-License-Identifier: GPL-2.0
/*
 * Running an emulated kernel. The double handles its faults while it runs: a fault in memory that
 * its device may access unprotects that memory, and any other ends the kernel with a sticky error.
 */
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include "memory.h"
#include "work.h"

/* Programs, heaps, stacks and mappings are above this; counts and sanitizer shadows are below. */
#define LOWEST_HOST_POINTER 0x500000000000ULL
/* No access through a pointer with this bit succeeds. */
#define POISON (1ULL << 55)

/* Emulated kernels are compiled to trap on a misaligned access, with SIGILL or SIGTRAP. */
static const int fault_signals[] = { SIGSEGV, SIGBUS, SIGILL, SIGTRAP };
static struct sigaction client_actions[ARRAY_SIZE(fault_signals)];
static _Thread_local sigjmp_buf *kernel_exit __attribute__((tls_model("initial-exec")));

static CUdevice kernel_device;
static uintptr_t last_fault;

/* A second fault at the same address is a write to read-only memory. */
static bool fault_resolve(uintptr_t address)
{
	bool again = address == last_fault;

	last_fault = address;
	return !again && memory_unprotect(address, 1, kernel_device, false);
}

static void restore_client_actions(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(fault_signals); i++)
		sigaction(fault_signals[i], &client_actions[i], NULL);
}

static void on_fault(int signal, siginfo_t *info, void *context)
{
	/* Another thread has crashed. It will fault again, into the client's own handler. */
	if (!kernel_exit)
		restore_client_actions();
	else if (signal == SIGILL || signal == SIGTRAP)
		siglongjmp(*kernel_exit, CUDA_ERROR_MISALIGNED_ADDRESS);
	else if (!fault_resolve((uintptr_t)info->si_addr))
		siglongjmp(*kernel_exit, CUDA_ERROR_ILLEGAL_ADDRESS);
}

/*
 * An emulated kernel could dereference any host pointer, but a GPU only those that the driver
 * mapped for it. Any other host pointer is poisoned, and only in its upper half, so that a 32-bit
 * field followed by pointer-like padding keeps its value.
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

static CUresult run_emulated(const struct op *op, sigjmp_buf *exit)
{
	const struct launch *launch = &op->launch;

	switch (sigsetjmp(*exit, 0)) {
	case 0:
		launch->emulated->run(launch->grid, launch->block, op->args,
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
	if (!op->launch.emulated)
		return CUDA_SUCCESS;
	translate_host_pointers(op);
	sigemptyset(&faults);
	for (size_t i = 0; i < ARRAY_SIZE(fault_signals); i++) {
		sigaddset(&faults, fault_signals[i]);
		sigaction(fault_signals[i], &action, &client_actions[i]);
	}
	pthread_sigmask(SIG_UNBLOCK, &faults, &client_mask);

	kernel_device = op->launch.context->device;
	last_fault = 0;
	kernel_exit = &exit;
	result = run_emulated(op, &exit);
	kernel_exit = NULL;

	pthread_sigmask(SIG_SETMASK, &client_mask, NULL);
	restore_client_actions();
	memory_protect();
	return result;
}
