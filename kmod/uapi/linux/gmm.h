/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * /dev/gmm tells a process whether an address still maps the pages that it
 * mapped when the process started to track it.
 *
 * Each open is a context, bound to the opener's address space. A tracked
 * *range* has a *slot*, one 64-bit word in a table that the process maps
 * read-only. Its *handle* is the value that the word holds while the range is
 * valid, so a check is one acquiring load and one comparison:
 *
 *	slots[GMM_SLOT_INDEX(handle)] == handle
 *
 * The load must be one access, in a 32-bit process too.
 *
 * Every ioctl struct starts with its size, which is at most 4096, and has the
 * same layout in 32- and 64-bit processes. Bytes beyond those that the module
 * knows, and reserved fields, must be zero.
 *
 * Within one ABI version the interface only grows: by ioctls, flags, verdicts,
 * and fields at the end of a struct or of the table's header. Zero in a new
 * input asks for the old behaviour, and zero in a new output means that the
 * module does not know it. A caller finds out what the module has by trying.
 *
 * Each errno has one meaning:
 *
 *  - E2BIG:      the struct has non-zero bytes that the module does not know
 *  - EACCES:     mmap() asked to write or execute the table
 *  - EFAULT:     the struct, or part of the range, is not mapped
 *  - EINTR:      the caller was killed
 *  - EINVAL:     a size, field or argument has a wrong value
 *  - ENOENT:     the handle names no range
 *  - ENOMEM:     out of kernel memory
 *  - ENOSPC:     every slot is in use
 *  - ENOTTY:     unknown ioctl
 *  - EOPNOTSUPP: unknown flag, or a reserved field that is not zero
 *  - EPERM:      the caller's address space is not the context's
 *
 * After fork, exec or being passed on, the fd gives EPERM to ioctl(), read()
 * and mmap(), and EPOLLERR to poll(). A child does not inherit the mapping.
 * Any word of the table may be read at any time; one never used is 0.
 */
#ifndef _UAPI_LINUX_GMM_H
#define _UAPI_LINUX_GMM_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* The version of this interface. */
#define GMM_ABI_VERSION 1
/* The room for a range's label, with its NUL. */
#define GMM_LABEL_SIZE 32

/*
 * A slot word: generation in bits 63-24, the slot's own index in bits 23-2,
 * state in bits 1-0. Generations start at 1, so 0 is no handle, and a slot
 * retires before its generation wraps.
 */
#define GMM_SLOT_STATE_BITS 2
#define GMM_SLOT_INDEX_BITS 22
#define GMM_SLOT_STATE(word) ((word) & ((1U << GMM_SLOT_STATE_BITS) - 1))
#define GMM_SLOT_INDEX(word) (((word) >> GMM_SLOT_STATE_BITS) & ((1U << GMM_SLOT_INDEX_BITS) - 1))
#define GMM_SLOT_GENERATION(word) ((word) >> (GMM_SLOT_STATE_BITS + GMM_SLOT_INDEX_BITS))

/**
 * enum gmm_slot_state - what is known of a range
 * @GMM_SLOT_VALID: The address maps the same pages. Their contents may differ:
 *	a hole punched in part of a page or huge page zeros it in place.
 * @GMM_SLOT_SUSPECT: Something may have changed; GMM_IOC_REVALIDATE decides.
 * @GMM_SLOT_STALE: The pages have changed, and the generation has moved. Final.
 * @GMM_SLOT_FREE: The range was untracked.
 *
 * An unmap, mremap, exit or exec makes a range stale. A protection or soft-dirty
 * change leaves it as it is, and any other event makes it suspect. The word
 * changes before the page tables do. A discarded page stays pinned while its
 * range is only suspect.
 */
enum gmm_slot_state {
	GMM_SLOT_VALID = 0,
	GMM_SLOT_SUSPECT = 1,
	GMM_SLOT_STALE = 2,
	GMM_SLOT_FREE = 3,
};

/**
 * struct gmm_table_header - the start of the table
 * @epoch: The number of changes so far. A change is a slot that turns suspect
 *	or stale, or that an ioctl leaves suspect. Further events on a suspect
 *	slot are not changes.
 *
 * Change n stores the slot word, then the slot's index in ring[n % ring_entries],
 * then n + 1 in @epoch. A reader copies the entries that it has not seen and
 * loads @epoch again; if that is ring_entries or more past the first of them,
 * they may have been overwritten and it must look at every slot.
 *
 * read() of 8 bytes from the fd gives the epoch without blocking, and poll()
 * reports EPOLLIN while the epoch differs from the one last read.
 */
struct gmm_table_header {
	__aligned_u64 epoch;
};

/**
 * struct gmm_ioc_info - GMM_IOC_INFO: agree on the ABI, and describe the table
 * @size: sizeof(struct gmm_ioc_info)
 * @abi: The caller's GMM_ABI_VERSION. A module that serves it leaves it there.
 *	Any other puts its own, and then no other output or call may be used.
 * @max_ranges: Output: the number of slots
 * @ring_entries: Output: the number of __u32 entries in the ring, a power of two
 * @table_size: Output: bytes to map at offset 0, PROT_READ and MAP_SHARED
 * @ring_offset: Output: where the ring starts in that mapping
 * @slots_offset: Output: where the slots start in that mapping
 *
 * This ioctl's number and first two fields are the same in every ABI version.
 */
struct gmm_ioc_info {
	__u32 size;
	__u32 abi;
	__u32 max_ranges;
	__u32 ring_entries;
	__aligned_u64 table_size;
	__aligned_u64 ring_offset;
	__aligned_u64 slots_offset;
};

/**
 * enum gmm_track_flags - how to track
 * @GMM_TRACK_WATCH: Do not pin.
 */
enum gmm_track_flags {
	GMM_TRACK_WATCH = 1 << 0,
};

/**
 * enum gmm_range_flags - how a range is tracked
 * @GMM_RANGE_PINNED: Its pages are pinned. Otherwise it is only watched.
 * @GMM_RANGE_SHARED: Part of it is a shared mapping.
 * @GMM_RANGE_OVER_LIMIT: It is watched because RLIMIT_MEMLOCK refused the pin.
 *
 * A caller ignores the flags that it does not know.
 */
enum gmm_range_flags {
	GMM_RANGE_PINNED = 1 << 0,
	GMM_RANGE_SHARED = 1 << 1,
	GMM_RANGE_OVER_LIMIT = 1 << 2,
};

/**
 * struct gmm_ioc_track - GMM_IOC_TRACK: start to track a range
 * @size: sizeof(struct gmm_ioc_track)
 * @flags: enum gmm_track_flags
 * @addr: First byte. The pages that hold the bytes are tracked.
 * @length: Bytes, at least 1
 * @label: For observers; NUL-terminated
 * @handle: Output
 * @range_flags: Output: enum gmm_range_flags
 * @reserved: Zero
 *
 * The range is pinned where that is allowed and does not change what the process
 * reads there, and watched otherwise: over the limit, disk files, device memory,
 * private mappings that are of a file or not writable, and a mixture of private
 * and read-only shared mappings. A watched range is not faulted in.
 *
 * A worker returns a stale range's pin and its charge against RLIMIT_MEMLOCK, with
 * no call from the process. A new pin waits for its own context's worker, and may
 * be refused while another context's has yet to run.
 *
 * A range starts suspect if an event collided with the call, as the pin's own
 * copy-on-write faults do, and stale if that event was an unmap.
 */
struct gmm_ioc_track {
	__u32 size;
	__u32 flags;
	__aligned_u64 addr;
	__aligned_u64 length;
	char label[GMM_LABEL_SIZE];
	__aligned_u64 handle;
	__u32 range_flags;
	__u32 reserved;
};

/**
 * enum gmm_verdict - what revalidation found
 * @GMM_VERDICT_SAME: The address maps the same pages. The slot is valid again,
 *	unless another event collided with the call.
 * @GMM_VERDICT_UNKNOWN: A watched range saw an event, which cannot be judged
 *	without a pin. It is watched afresh, under a new generation and handle.
 * @GMM_VERDICT_UNMAPPED: Stale: part of the range was unmapped or moved, even if
 *	the same pages are back, or the address space has ended.
 * @GMM_VERDICT_REPLACED: Stale: a page was discarded or replaced.
 *
 * A verdict that the caller does not know means that the range is stale.
 */
enum gmm_verdict {
	GMM_VERDICT_SAME = 0,
	GMM_VERDICT_UNKNOWN = 1,
	GMM_VERDICT_UNMAPPED = 2,
	GMM_VERDICT_REPLACED = 3,
};

/**
 * struct gmm_ioc_revalidate - GMM_IOC_REVALIDATE: judge a range, in one pass
 * @size: sizeof(struct gmm_ioc_revalidate)
 * @verdict: Output: enum gmm_verdict
 * @handle: The range. Replaced on GMM_VERDICT_UNKNOWN, after which the old one
 *	gives ENOENT, also to a call that another thread has under way. If the
 *	struct cannot be written back, it is the slot's word without its state.
 *
 * The pass covers the span that the events touched. If another event collides
 * with it, the verdict applies only to this call and the slot stays suspect.
 * A valid range gives GMM_VERDICT_SAME, and a stale one its verdict again.
 */
struct gmm_ioc_revalidate {
	__u32 size;
	__u32 verdict;
	__aligned_u64 handle;
};

/**
 * struct gmm_ioc_untrack - GMM_IOC_UNTRACK: release a range and its slot
 * @size: sizeof(struct gmm_ioc_untrack)
 * @reserved: Zero
 * @handle: The range. A stale range keeps its slot and handle until this call.
 */
struct gmm_ioc_untrack {
	__u32 size;
	__u32 reserved;
	__aligned_u64 handle;
};

/**
 * struct gmm_ioc_relabel - GMM_IOC_RELABEL: change what observers call a range
 * @size: sizeof(struct gmm_ioc_relabel)
 * @reserved: Zero
 * @handle: The range. A stale one keeps the label that it died with.
 * @label: NUL-terminated
 */
struct gmm_ioc_relabel {
	__u32 size;
	__u32 reserved;
	__aligned_u64 handle;
	char label[GMM_LABEL_SIZE];
};

/* The numbers carry no size, so that the structs can grow. */
#define GMM_IOC_TYPE 0xb9
#define GMM_IOC_INFO _IO(GMM_IOC_TYPE, 0x80)
#define GMM_IOC_TRACK _IO(GMM_IOC_TYPE, 0x81)
#define GMM_IOC_REVALIDATE _IO(GMM_IOC_TYPE, 0x82)
#define GMM_IOC_UNTRACK _IO(GMM_IOC_TYPE, 0x83)
#define GMM_IOC_RELABEL _IO(GMM_IOC_TYPE, 0x84)

#endif /* _UAPI_LINUX_GMM_H */
