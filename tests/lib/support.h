/* SPDX-License-Identifier: GPL-2.0 */
/* Helpers for the library's tests. A helper that fails aborts, with the library's message. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <libgmm.h>

#include "../double/double.h"
#include "test_kernels.h"

#define MIB ((size_t)1 << 20)

#define TENSORS(...) ((struct gmm_tensor[]){ __VA_ARGS__ })
#define NAMES(...) ((const char *[]){ __VA_ARGS__ })
/* LIST(NAMES("a", "b"), a, b) */
#define LIST(names, ...)                                                               \
	(&(struct gmm_list){ sizeof(TENSORS(__VA_ARGS__)) / sizeof(struct gmm_tensor), \
			     TENSORS(__VA_ARGS__), names })

struct rig {
	struct gmm *gmm;
	struct gmm_stream *stream;
	struct gmm_kernel *axpy, *expect, *expect_unseen, *gate;
	bool gpu;
};

/* Aborts with gmm_last_error() unless @ret is 0. */
void must(int ret);
/* Aborts with @what and errno unless @ok. */
void must_syscall(bool ok, const char *what);

void rig_open(struct rig *rig, const struct gmm_opts *opts);
void rig_close(struct rig *rig);
struct gmm_kernel_def axpy_def(void);

/*
 * Tensors are vectors of U32 unless a test needs more. Word i of pattern p is
 * pattern_word(p, i).
 */
uint32_t pattern_word(uint32_t pattern, size_t i);
void pattern_set(void *addr, size_t bytes, uint32_t pattern);
bool pattern_is(const void *addr, size_t bytes, uint32_t pattern);

struct gmm_tensor words_at(gmm_id id, uint64_t offset, size_t bytes);
struct gmm_tensor words(struct rig *rig, size_t bytes, enum gmm_place place);
struct gmm_tensor patterned(struct rig *rig, size_t bytes, enum gmm_place place, uint32_t pattern);
struct gmm_tensor adopted(struct rig *rig, void *addr, size_t bytes, uint32_t flags);
/* Syncs the stream. */
bool holds_pattern(struct rig *rig, const struct gmm_tensor *tensor, uint32_t pattern);
void upload(struct rig *rig, const struct gmm_tensor *tensor, const void *bytes);
void download(struct rig *rig, const struct gmm_tensor *tensor, void *bytes);
int launch_axpy(struct rig *rig, struct gmm_tensor y, uint32_t a, struct gmm_tensor x);

/* Allocates device storage on @stream, and queues a fill with @value there. */
struct gmm_tensor filled_on(struct rig *rig, struct gmm_stream *stream, size_t bytes,
			    uint32_t value);
/* Returns a zeroed device word for queue_expect() to set. */
uint32_t *verdict(struct rig *rig);
/* Queues a check that sets *@wrong unless every word of @x is @value. */
int queue_expect(struct rig *rig, struct gmm_stream *stream, struct gmm_tensor x, uint32_t value,
		 uint32_t *wrong);
/* Like queue_expect(), but gmm is not told that the kernel reads @x. */
int queue_expect_unseen(struct rig *rig, struct gmm_stream *stream, const void *x, size_t bytes,
			uint32_t value, uint32_t *wrong);
/* Returns whether *@wrong is set. Caller has synchronised the stream that ran the check. */
bool went_wrong(struct rig *rig, uint32_t *wrong);

struct gmm_stream *new_stream(struct rig *rig);
struct gmm_pool_info pool_info(struct rig *rig, enum gmm_place place);
/* Leaves @bytes free in the pool, in small and large blocks, so that it polls no stream. */
void warm_pool(struct rig *rig, enum gmm_place place, size_t bytes);

void *address(struct rig *rig, gmm_id id);
struct gmm_storage_info query(struct rig *rig, gmm_id id);

/*
 * Delays the work that is queued next, until gate_open() or for at most @ms. The CUDA double runs
 * nothing before it is waited for, and a real GPU is only delayed.
 */
void gate_close(struct rig *rig, unsigned int ms);
void gate_open(void);
/* Returns false on a real GPU, where the gate may open at any time. */
bool gate_holds(const struct rig *rig);

/* host_memory.c */

/*
 * Maps anonymous memory, at exactly @at unless that is NULL. A hole that a test makes in it stays
 * unmapped, whatever other threads and the sanitizers map meanwhile.
 */
void *map(void *at, size_t bytes);
bool is_readable(const void *addr);
/* From here on the module pins at most @bytes for this user, even if that is root. */
void limit_pins(size_t bytes);

/* double_control.c */

/* Loads the driver if necessary. */
bool on_double(void);
struct cuda_double_stats double_stats(void);
/* Adds to CUDA_DOUBLE, before the process's first driver call. */
void double_setting(const char *setting);
void *driver_symbol(const char *name);
void double_fail(const char *call, unsigned int skip, int result);
/* Checks the heap and the double for leaks. The harness exits before either would report them. */
bool leaked(void);
/* Checks only the double. */
bool driver_leaked(void);

/* scratch.c */

/* Returns a path in the test's own temporary directory, valid for three more calls. */
const char *scratch(const char *name);
size_t scratch_files(void);
void scratch_remove(void);
void write_file(const char *path, const void *bytes, size_t size);
/* Writes a safetensors file with @header and @size bytes that count up from 0. Returns its path. */
const char *write_safetensors(const char *header, size_t size);
char *read_file(const char *path, size_t *size);

#endif /* SUPPORT_H */
