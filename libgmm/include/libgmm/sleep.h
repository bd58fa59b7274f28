/* SPDX-License-Identifier: MIT */
/*
 * A sleeping arena has given its physical memory back. Its ids and addresses stay, so its graphs
 * stay valid. Whatever would access it through gmm meanwhile, or allocate in it, returns -ENXIO.
 *
 * Contents are kept in host memory, the *backups*, or are discarded. After the wake, whatever would
 * read discarded bytes through gmm returns -ENODATA until all of them have been written, by any
 * code.
 */
#ifndef LIBGMM_SLEEP_H
#define LIBGMM_SLEEP_H

#include <libgmm/arena.h>
#include <libgmm/rcache.h>
#include <libgmm/stream.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * enum gmm_contents - what a sleep does with some bytes
 * @GMM_KEEP: The wake restores them.
 * @GMM_DISCARD: They are lost, and reading them is refused until they have been written.
 * @GMM_UNUSED: They hold nothing, like the free blocks of another allocator's segment.
 */
enum gmm_contents {
	GMM_KEEP = 0,
	GMM_DISCARD = 1,
	GMM_UNUSED = 2,
};

/**
 * struct gmm_sleep_opts - what a sleep keeps
 * @size: sizeof(struct gmm_sleep_opts)
 * @keep: Tensors in the arena whose bytes are kept, or NULL
 * @discard: Tensors whose bytes are discarded, gaps included, even if they are in @keep; or NULL.
 *	Their names, if any, appear in errors.
 * @checkpoint: A path, or NULL. A tensor in @keep that equals the checkpoint's tensor of its name,
 *	after a cast to its dtype, gets no backup: the wake reads it from the file. Until then the
 *	file may be removed or replaced by a rename, but must not be written to.
 * @rest: enum gmm_contents, for all other bytes
 * @reserved: Zero
 */
struct gmm_sleep_opts {
	size_t size;
	const struct gmm_list *keep;
	const struct gmm_list *discard;
	const char *checkpoint;
	uint32_t rest;
	uint32_t reserved;
};

/**
 * gmm_arena_sleep() - wait for the device, and give an arena's physical memory back
 * @arena: The arena
 * @opts: Options, or NULL to keep everything
 *
 * What has the digest of its backup from an earlier sleep is not copied again. If the arena is
 * asleep already, this only discards more. It waits for any save or load that uses the arena, so do
 * not call it from their callbacks.
 *
 * Return: 0; or a negative errno, and then the arena is as it was.
 */
int gmm_arena_sleep(struct gmm_arena *arena, const struct gmm_sleep_opts *opts);

/**
 * gmm_arena_wake() - map new memory at an arena's addresses, and restore what was kept
 * @arena: The arena. If it is awake, this does nothing.
 *
 * The backups stay, for the next sleep.
 *
 * Return: 0; or a negative errno, and then it is still asleep, holds no device memory and has lost
 * nothing. -EBADMSG means that the sleep's checkpoint has changed; discard its tensors, and retry.
 */
int gmm_arena_wake(struct gmm_arena *arena);

/**
 * gmm_arena_check() - check that an arena is awake, and that all that it discarded has been written
 * @arena: The arena
 *
 * Storage with GMM_ALLOC_SCRATCH is left out. While any is in doubt, this waits for the device.
 *
 * A wake fills discarded memory with an 8-byte mark. This call, like the first read through gmm,
 * searches for it, and memory without a mark is not searched again. Any change counts as a write.
 * One to a single byte counts for its 8-byte word, and up to 3 bytes at a tensor's ends are
 * ignored. Data that contains the mark itself is refused until gmm_arena_declare().
 *
 * Return: 0, -ENXIO, -ENODATA with the names in the message, or another negative errno.
 */
int gmm_arena_check(struct gmm_arena *arena);

/**
 * gmm_check_access() - make the checks of gmm's own operations for other code's access
 * @gmm: The context
 * @addr: The first byte. Memory that the context does not own always passes.
 * @size: How many bytes
 * @access: enum gmm_access. GMM_WRITE does not check for a read.
 *
 * Return: 0; -ENXIO if it is asleep; -ENODATA for a read of what was discarded; -EROFS for a write
 * to what is read-only; or another negative errno.
 */
int gmm_check_access(struct gmm *gmm, const void *addr, size_t size, uint32_t access);

/**
 * gmm_arena_declare() - allow reads of discarded bytes that have not all been written
 * @arena: The arena
 * @addr: Their address, or NULL for the whole arena
 * @size: How many
 *
 * It is for memory such as a KV cache, whose readers use only what they have written. The other
 * bytes are NaNs in every floating dtype of 16 bits or more.
 *
 * Return: 0 or a negative errno.
 */
int gmm_arena_declare(struct gmm_arena *arena, const void *addr, size_t size);

/**
 * gmm_arena_pin_backups() - allocate and pin now the backups that a sleep will need
 * @arena: The arena
 * @opts: As for that sleep. Its checkpoint is not used.
 *
 * Pinning is most of a first sleep's time. These stay until gmm_arena_release_backups(), whereas
 * other backups go with the first sleep that does not need them.
 *
 * Return: 0 or a negative errno.
 */
int gmm_arena_pin_backups(struct gmm_arena *arena, const struct gmm_sleep_opts *opts);

/**
 * gmm_arena_release_backups() - give the backups' host memory back
 * @arena: The arena
 *
 * Return: 0, or -ENXIO while it is asleep.
 */
int gmm_arena_release_backups(struct gmm_arena *arena);

/**
 * gmm_arena_register() - keep a registration of an arena's storage on its present physical memory
 * @arena: The arena, which is awake
 * @id: The storage
 * @reg: Called now, and at each wake while @id lives. If it fails, so does the call or the wake.
 * @dereg: Called at each sleep, and by gmm_arena_deregister() or when the arena is released
 * @arg: Passed to both, which must not call libgmm
 * @out: The registration, whose cookie changes at each wake
 *
 * NCCL's and RDMA's registrations refer to physical memory, and do not survive a sleep.
 *
 * Return: 0 or a negative errno.
 */
int gmm_arena_register(struct gmm_arena *arena, gmm_id id, gmm_register_fn reg,
		       gmm_deregister_fn dereg, void *arg, const struct gmm_registration **out);

/**
 * gmm_arena_deregister() - end a registration from gmm_arena_register()
 * @arena: Its arena
 * @registration: The registration, or NULL
 */
void gmm_arena_deregister(struct gmm_arena *arena, const struct gmm_registration *registration);

/**
 * struct gmm_arena_info - the state of an arena
 * @size: sizeof(struct gmm_arena_info), set by the caller
 * @generation: How often it has woken, and so has had new physical memory
 * @mapped: The bytes of physical memory that it has now
 * @backups: The bytes of host memory that its backups take
 * @copied: The bytes that its last sleep copied to those
 * @in_checkpoint: The bytes that its last sleep left to the checkpoint
 * @asleep: Nonzero if it is asleep
 * @reserved: Zero
 */
struct gmm_arena_info {
	size_t size;
	uint64_t generation;
	uint64_t mapped;
	uint64_t backups;
	uint64_t copied;
	uint64_t in_checkpoint;
	uint32_t asleep;
	uint32_t reserved;
};

/**
 * gmm_arena_query() - describe an arena
 * @arena: The arena
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_arena_query(struct gmm_arena *arena, struct gmm_arena_info *info);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_SLEEP_H */
