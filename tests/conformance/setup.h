/* SPDX-License-Identifier: GPL-2.0 */
/* What questions set their scenes with. A helper that fails ends the question, unless it says. */
#ifndef SETUP_H
#define SETUP_H

#include <stdint.h>

#include "driver.h"

extern const char conformance_kernels_image[], variable_image[];

/* Memory is filled with one byte, which tells whose contents a copy saw. */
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

/* Initialises the driver and those three, and makes the context current. */
void scene_open(void);
int device_attribute(CUdevice_attribute attribute);
CUstream stream_new(void);

/* Ends the question, quoting errno, unless a system call was @done. */
void need(bool done, const char *call);
size_t page_size(void);
/* Anonymous memory, filled with @byte. */
char *host_new(size_t size, int byte);
/* The same, registered. */
char *registered_new(size_t size, int byte);
/* An unlinked file in TMPDIR, /var/tmp or the current folder, whichever is first on a disk. */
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
/* Queues it on the stream, for one byte. The result is the caller's to judge. */
CUresult store_launch(CUfunction function, CUdeviceptr to, int byte, uint64_t ns);

/* A copy node's parameters. With a @host, that is the source. */
CUDA_MEMCPY3D copy_params(CUdeviceptr to, CUdeviceptr from, const void *host, size_t size);
/* Launches @exec on the stream and waits. The result is the caller's to judge. */
CUresult replay(CUgraphExec exec);

/* The first of these in a question ends it on a device without virtual memory management. */
size_t granule(void);
CUmemAllocationProp physical_properties(void);
CUmemAccessDesc read_write(void);
CUdeviceptr reservation_new(size_t granules);
/* One granule. */
CUmemGenericAllocationHandle physical_new(void);
/* Maps one granule and grants access. */
void physical_map(CUdeviceptr at, CUmemGenericAllocationHandle handle);

#endif /* SETUP_H */
