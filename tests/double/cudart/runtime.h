/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A stand-in for libcudart.so.13 over the public driver API. NVIDIA's own needs private tables
 * of the driver, which the double does not have.
 *
 * Streams, events and graphs are the driver's handles, and the runtime's error codes are the
 * driver's. A call that is not defined here prints its name and returns cudaErrorNotSupported.
 */
#ifndef RUNTIME_H
#define RUNTIME_H

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

/* Records an error for cudaGetLastError(), and returns it. */
cudaError_t runtime_result(CUresult result);
/* Makes the primary context of the thread's device current, unless another context is. */
CUresult runtime_context(void);

/* The body of a call that needs a context. */
#define IN_CONTEXT(work) runtime_result(runtime_context() ?: (work))

#endif /* RUNTIME_H */
