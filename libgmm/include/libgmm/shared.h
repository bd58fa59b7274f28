/* SPDX-License-Identifier: MIT */
/*
 * The shared cache keeps loaded checkpoints in a user's shared memory. It has one *entry*
 * for each checkpoint and cast, which outlives the process that built it.
 */
#ifndef LIBGMM_SHARED_H
#define LIBGMM_SHARED_H

#include <libgmm/load.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * struct gmm_shared_opts - which shared cache, and how to use it
 * @size: sizeof(struct gmm_shared_opts)
 * @folder: The directory of the entries. Default: $GMM_SHARED_DIR, or else
 *	/dev/shm/gmm-UID. It must be owned by the user, be inaccessible to others, and not
 *	be a symbolic link.
 * @budget: The limit on the entries' total size. Default: $GMM_SHARED_BUDGET, or else half
 *	of the memory that the cgroup allows.
 * @flags: enum gmm_shared_flags
 * @reserved: Zero
 */
struct gmm_shared_opts {
	size_t size;
	const char *folder;
	uint64_t budget;
	uint32_t flags;
	uint32_t reserved;
};

/**
 * enum gmm_shared_flags - how to use the shared cache
 * @GMM_SHARED_REQUIRE: Where the cache cannot be used, fail with the reason instead of
 *	falling back to an ordinary load.
 * @GMM_SHARED_DEVICE: Use a *device entry*, which is in the memory of the context's GPU. Every
 *	process maps that one copy, read-only. It lives while any of them holds its list, and does
 *	not count against the budget or a pool's limit. The load's place is ignored.
 */
enum gmm_shared_flags {
	GMM_SHARED_REQUIRE = 1 << 0,
	GMM_SHARED_DEVICE = 1 << 1,
};

/**
 * gmm_shared_load() - attach a checkpoint's entry, building it first if needed
 * @gmm: The context
 * @path: As for gmm_checkpoint_open()
 * @load: As for gmm_load(), but without parts; or NULL
 * @opts: Options, or NULL
 * @out: The tensors and their names. Release the list with gmm_list_release(), not its ids.
 *	That waits for queued work, and leaves the entry in the cache. Where gmm_free()
 *	would return -EBUSY, the list remains until gmm_close().
 *
 * The tensors are views of one storage. In GMM_HOST that is the entry itself, read-only and
 * valid even if the cache or the files change. In GMM_DEVICE it is a writable copy,
 * except with GMM_SHARED_DEVICE. An entry whose files have changed since is rebuilt. If another
 * process is building it, the call waits for that, and can be cancelled.
 *
 * If there is no room or the directory cannot be used, this is gmm_load(), and
 * gmm_shared_query() says why.
 *
 * An entry records the device, inode, size, mtime and ctime of the file, or of the index and every
 * shard, and a change of any is a miss. So that the next write changes its timestamps, a file that
 * has just been written is read only after 25 ms, or 2 s if timestamps are in whole seconds.
 *
 * A store through a mapping of the file is a miss too. On a disk, building an entry writes the
 * dirty pages back, which write-protects them, so the next store changes the times. On tmpfs it may
 * not, so each attach reads the files and compares a checksum; a listing does not, and may show
 * such an entry as idle.
 *
 * Return: 0 or a negative errno.
 */
int gmm_shared_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *load,
		    const struct gmm_shared_opts *opts, struct gmm_list **out);

/**
 * enum gmm_shared_outcome - what gmm_shared_load() did
 * @GMM_SHARED_HIT: It found the entry.
 * @GMM_SHARED_ADDED: It built the entry.
 * @GMM_SHARED_BYPASSED: It fell back to an ordinary load.
 *
 * The cache is bypassed in these cases:
 *
 * - The entry exceeds the budget, or ``ulimit -f``.
 * - The file system has no room, even without the idle entries. Pages are reserved first, so
 *   running out never causes SIGBUS, and a file system without fallocate() is not used.
 * - The directory cannot be created, is a symbolic link or is not the user's alone.
 * - The builder has made no progress for 30 s, or another process has kept the directory locked for
 *   10 s. The progress callback can cancel either wait. A hit waits for neither, and a listing or
 *   an eviction proceeds without the lock after 2 s.
 * - For a device entry, the device cannot export its memory.
 * - The files keep changing, or are written during the build.
 */
enum gmm_shared_outcome {
	GMM_SHARED_HIT = 0,
	GMM_SHARED_ADDED = 1,
	GMM_SHARED_BYPASSED = 2,
};

/**
 * struct gmm_shared_info - where a list came from
 * @size: sizeof(struct gmm_shared_info), set by the caller
 * @reason: Why the cache was bypassed, safe to print; else NULL. It lives as long as the
 *	list.
 * @bytes: The entry's size, or 0 if the cache was bypassed
 * @outcome: enum gmm_shared_outcome
 * @fd: The entry's file, or -1 unless the list is the entry itself. The list owns it: use
 *	it only to make a MAP_PRIVATE mapping, which gives tensors that are copy-on-write
 *	and outlive the list.
 * @offset: Where in that file the list's storage starts
 * @holders: For a device entry, how many lists hold it now, in all processes; else 0
 * @has_builder: Nonzero if the list that built that entry is among them
 */
struct gmm_shared_info {
	size_t size;
	const char *reason;
	uint64_t bytes;
	uint32_t outcome;
	int32_t fd;
	uint64_t offset;
	uint32_t holders;
	uint32_t has_builder;
};

/**
 * gmm_shared_query() - describe where a list came from
 * @list: The pointer that gmm_shared_load() returned, not a copy
 * @info: Receives the result
 *
 * Return: 0, or -EINVAL for a list that another call returned.
 */
int gmm_shared_query(const struct gmm_list *list, struct gmm_shared_info *info);

/**
 * struct gmm_shared_entry - one entry of the shared cache
 * @size: sizeof(struct gmm_shared_entry)
 * @source: The safetensors file or the index that it was loaded from; or the
 *	entry's own name, if it is damaged or from another version of libgmm
 * @bytes: Its size
 * @tensors: How many it holds
 * @last_used: When it was last attached, in seconds since 1970
 * @dtype: What its floating tensors were cast to, or 0
 * @attached: Nonzero if some process has it attached
 * @stale: Nonzero if its files have changed, so that it will not be attached again
 * @reserved: Zero
 * @device: For a device entry, its GPU's UUID; else NULL
 * @holders: The processes that hold a device entry. 0 stands for one whose id is not known.
 * @nr_holders: How many
 */
struct gmm_shared_entry {
	size_t size;
	const char *source;
	uint64_t bytes;
	uint64_t tensors;
	int64_t last_used;
	uint32_t dtype;
	uint32_t attached;
	uint32_t stale;
	uint32_t reserved;
	const char *device;
	const uint32_t *holders;
	size_t nr_holders;
};

/**
 * typedef gmm_shared_fn - receives one entry
 * @arg: The caller's argument
 * @entry: The entry, which is valid until this returns
 */
typedef void (*gmm_shared_fn)(void *arg, const struct gmm_shared_entry *entry);

/**
 * gmm_shared_list() - describe each entry, in eviction order
 * @opts: Options, or NULL
 * @fn: Called for each
 * @arg: Passed to it
 *
 * Return: 0, -EACCES if the directory is not private, or another negative errno.
 */
int gmm_shared_list(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg);

/**
 * gmm_shared_describe() - describe one entry, for a monitor
 * @fd: The entry's file, open for reading. It may be another user's, and is not trusted.
 * @fn: Called once, on success
 * @arg: Passed to it
 *
 * This takes no lock and opens no other file, so it reports no @attached, @stale or @holders.
 *
 * Return: 0, -EBADMSG if it is not an entry of this version of libgmm, or another negative errno.
 */
int gmm_shared_describe(int fd, gmm_shared_fn fn, void *arg);

/**
 * gmm_shared_remove() - evict a checkpoint's entries, of every cast
 * @path: As for gmm_shared_load(), or the source of an entry; NULL for all entries
 * @opts: Options, or NULL
 * @fn: Called for each that was evicted; may be NULL
 * @arg: Passed to it
 *
 * Return: 0, -ENOENT if @path has no entry, or as gmm_shared_list().
 */
int gmm_shared_remove(const char *path, const struct gmm_shared_opts *opts, gmm_shared_fn fn,
		      void *arg);

/**
 * gmm_shared_prune() - evict the stale entries, and then others until within the budget
 * @opts: Options, or NULL
 * @fn: Called for each that was evicted; may be NULL
 * @arg: Passed to it
 *
 * Return: As gmm_shared_list().
 */
int gmm_shared_prune(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg);

/**
 * gmm_parse_size() - read a size as $GMM_SHARED_BUDGET and the commands do
 * @text: Such as "4096", "1.5G", "100MB" or "512MiB", in any case. K, M, G and T
 *	are powers of 1000, as on the Hugging Face hub; with an "i", of 1024.
 * @bytes: The size, which is at least 1
 *
 * Return: 0 or -EINVAL.
 */
int gmm_parse_size(const char *text, uint64_t *bytes);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_SHARED_H */
