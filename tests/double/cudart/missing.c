// SPDX-License-Identifier: GPL-2.0
/* Every call of the runtime's headers, as a weak symbol that the other files may override. */
#include <cuda.h>
#include <stdio.h>

/* Declared here because runtime.h would include the calls' real prototypes. */
int runtime_result(CUresult result);

#define MISSING(name)                                                           \
	int name(void);                                                         \
	__attribute__((weak)) int name(void)                                    \
	{                                                                       \
		fputs("CUDA double: the runtime has no " #name "()\n", stderr); \
		return runtime_result(CUDA_ERROR_NOT_SUPPORTED);                \
	}

CALLS
