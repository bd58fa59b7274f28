/* SPDX-License-Identifier: GPL-2.0 */
/* Setup helpers for questions. A helper that fails ends the question, unless noted otherwise. */
#ifndef SETUP_H
#define SETUP_H

#include <stdint.h>

#include "driver.h"

extern const char conformance_kernels_image[], variable_image[];

/* Memory is filled with one byte value, which identifies the contents that a copy saw. */
enum {
	BLANK = 0x11,
	OLD = 0x22,
	NEW = 0x33,
	MIXED = -1,
};

/* The first device, its primary context, and a non-blocking stream. */
extern CUdevice device;
extern CUcontext context;
extern CUstream stream;

/* Initialises the driver, @device, @context and @stream, and makes the context current. */
void setup_context(void);
int device_attribute(CUdevice_attribute attribute);
CUstream stream_new(void);

/* Ends the question, quoting errno, unless a system call was @done. */
void need(bool done, const char *call);
size_t page_size(void);
/* Anonymous memory, filled with @byte. */
char *host_new(size_t size, int byte);
/* Like host_new(), and registers the memory. */
char *registered_new(size_t size, int byte);
/* Creates an unlinked file in the first of TMPDIR, /var/tmp and "." that is on a disk. */
int disk_file(size_t size, int byte);
/* The byte that fills the range, or MIXED. */
int host_byte(const void *host, size_t size);
/* "blank", "old", "new" or "other". */
const char *byte_name(int byte);

CUdeviceptr device_new(size_t size, int byte);
void device_fill(CUdeviceptr to, size_t size, int byte);
int device_byte(CUdeviceptr from, size_t size);
/* Copies @host to the device. Answers "@what=" with what arrived, or with the error. */
void answer_upload(const char *what, const void *host, size_t size);

CUmodule module_new(const void *image);
/* conformance_store, from a module that is loaded once. */
CUfunction store_kernel(void);
/* Launches @function on @stream to store one byte. Returns the result, even a failure. */
CUresult store_launch(CUfunction function, CUdeviceptr to, int byte, uint64_t ns);

/* A copy node's parameters. With a @host, that is the source. */
CUDA_MEMCPY3D copy_params(CUdeviceptr to, CUdeviceptr from, const void *host, size_t size);
/* Launches @exec on @stream and waits. Returns the result, even a failure. */
CUresult replay(CUgraphExec exec);

/* Each helper below ends the question if the device has no virtual memory management. */

size_t granule(void);
CUmemAllocationProp physical_properties(void);
CUmemAccessDesc read_write(void);
CUdeviceptr reservation_new(size_t granules);
/* Creates one granule of physical memory. */
CUmemGenericAllocationHandle physical_new(void);
/* Maps one granule and grants access. */
void physical_map(CUdeviceptr at, CUmemGenericAllocationHandle handle);

#endif /* SETUP_H */
