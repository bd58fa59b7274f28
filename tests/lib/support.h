/* SPDX-License-Identifier: GPL-2.0 */
/* What the library's tests share. A helper that fails aborts, with the library's message. */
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

/* Device storage for @stream, and a fill of it there. */
struct gmm_tensor filled_on(struct rig *rig, struct gmm_stream *stream, size_t bytes,
			    uint32_t value);
/*
 * Queues a check that every word of @x is @value, which sets the *verdict* at @wrong
 * otherwise. gmm is not told that the second reads @x.
 */
uint32_t *verdict(struct rig *rig);
int queue_expect(struct rig *rig, struct gmm_stream *stream, struct gmm_tensor x, uint32_t value,
		 uint32_t *wrong);
int queue_expect_unseen(struct rig *rig, struct gmm_stream *stream, const void *x, size_t bytes,
			uint32_t value, uint32_t *wrong);
/* The stream that has the check must have been synchronised. */
bool went_wrong(struct rig *rig, uint32_t *wrong);

struct gmm_stream *new_stream(struct rig *rig);
struct gmm_pool_info pool_info(struct rig *rig, enum gmm_place place);
/* Leaves the pool this many bytes free, in small blocks and in large, so that it polls no stream. */
void warm_pool(struct rig *rig, enum gmm_place place, size_t bytes);

void *address(struct rig *rig, gmm_id id);
struct gmm_storage_info query(struct rig *rig, gmm_id id);

/*
 * Holds back what is queued next, until gate_open() or for @ms at most. The CUDA
 * double runs nothing before it is waited for, and a real GPU is only delayed.
 */
void gate_close(struct rig *rig, unsigned int ms);
void gate_open(void);
/* False on a real GPU, where the gate may open at any time. */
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

/* A path in a folder that is the test's own. The result lasts for a few more calls. */
const char *scratch(const char *name);
size_t scratch_files(void);
void scratch_remove(void);
void write_file(const char *path, const void *bytes, size_t size);
/* A safetensors file with this header, and @size bytes of data that count up from 0. */
const char *write_safetensors(const char *header, size_t size);
char *read_file(const char *path, size_t *size);

#endif /* SUPPORT_H */
