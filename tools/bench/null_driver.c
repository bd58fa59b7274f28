// SPDX-License-Identifier: MIT
/* A libcuda.so.1 whose calls do nothing, so that only what "gmm watch" adds to one is timed. */
int null_call(void);

int null_call(void)
{
	return 0;
}

#define NULL_CALL(name) int name(void) __attribute__((alias("null_call")))

NULL_CALL(cuCtxPopCurrent_v2);
NULL_CALL(cuCtxPushCurrent_v2);
NULL_CALL(cuCtxSynchronize);
NULL_CALL(cuMemHostRegister_v2);
NULL_CALL(cuMemHostUnregister);
NULL_CALL(cuMemcpyHtoDAsync_v2);
NULL_CALL(cuStreamIsCapturing);
