// SPDX-License-Identifier: GPL-2.0
#include <dlfcn.h>

#include "../plain.h"
#include "torch_kernels.h"

/* Its GPU code is empty: it only ever runs emulated. */
PLAIN_KERNEL(torch_operator, struct torch_args args)
{
#ifndef __CUDA_ARCH__
	void *run = dlsym(RTLD_DEFAULT, "torch_operator_run");

	/* A fault, as from an assertion on the device. */
	if (!run || ((__typeof__(&torch_operator_run))run)(&args))
		*(volatile char *)args.pointers[TORCH_POINTERS - 1] = 0;
#endif
}
