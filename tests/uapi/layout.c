// SPDX-License-Identifier: GPL-2.0
/*
 * The module's ABI in literal numbers, the same for 32- and 64-bit processes. Existing binaries
 * depend on each line: add to this file, and change nothing in it except the size of a struct that
 * has grown.
 */
#include <stddef.h>

#include <linux/gmm.h>
#include <linux/gmm_netlink.h>

#ifdef __cplusplus
#define PIN(name, value) static_assert((name) == (value), #name " must stay " #value)
#else
#define PIN(name, value) _Static_assert((name) == (value), #name " must stay " #value)
#endif

#define STRUCT(name, size)              \
	PIN(sizeof(struct name), size); \
	PIN(__alignof__(struct name), 8)
#define FIELD(name, field, offset, size)           \
	PIN(offsetof(struct name, field), offset); \
	PIN(sizeof(((struct name *)0)->field), size)

PIN(GMM_ABI_VERSION, 1);
PIN(GMM_LABEL_SIZE, 32);

PIN(GMM_SLOT_STATE_BITS, 2);
PIN(GMM_SLOT_INDEX_BITS, 22);
PIN(GMM_SLOT_STATE(0xfedcba9876d43217ULL), 3);
PIN(GMM_SLOT_INDEX(0xfedcba9876d43217ULL), 0x350c85);
PIN(GMM_SLOT_GENERATION(0xfedcba9876d43217ULL), 0xfedcba9876);

PIN(GMM_SLOT_VALID, 0);
PIN(GMM_SLOT_SUSPECT, 1);
PIN(GMM_SLOT_STALE, 2);
PIN(GMM_SLOT_FREE, 3);

PIN(GMM_TRACK_WATCH, 1);

PIN(GMM_RANGE_PINNED, 1);
PIN(GMM_RANGE_SHARED, 2);
PIN(GMM_RANGE_OVER_LIMIT, 4);

PIN(GMM_VERDICT_SAME, 0);
PIN(GMM_VERDICT_UNKNOWN, 1);
PIN(GMM_VERDICT_UNMAPPED, 2);
PIN(GMM_VERDICT_REPLACED, 3);

PIN(GMM_IOC_TYPE, 0xb9);
PIN(GMM_IOC_INFO, 0xb980);
PIN(GMM_IOC_TRACK, 0xb981);
PIN(GMM_IOC_REVALIDATE, 0xb982);
PIN(GMM_IOC_UNTRACK, 0xb983);
PIN(GMM_IOC_RELABEL, 0xb984);

STRUCT(gmm_table_header, 8);
FIELD(gmm_table_header, epoch, 0, 8);

STRUCT(gmm_ioc_info, 40);
FIELD(gmm_ioc_info, size, 0, 4);
FIELD(gmm_ioc_info, abi, 4, 4);
FIELD(gmm_ioc_info, max_ranges, 8, 4);
FIELD(gmm_ioc_info, ring_entries, 12, 4);
FIELD(gmm_ioc_info, table_size, 16, 8);
FIELD(gmm_ioc_info, ring_offset, 24, 8);
FIELD(gmm_ioc_info, slots_offset, 32, 8);

STRUCT(gmm_ioc_track, 72);
FIELD(gmm_ioc_track, size, 0, 4);
FIELD(gmm_ioc_track, flags, 4, 4);
FIELD(gmm_ioc_track, addr, 8, 8);
FIELD(gmm_ioc_track, length, 16, 8);
FIELD(gmm_ioc_track, label, 24, 32);
FIELD(gmm_ioc_track, handle, 56, 8);
FIELD(gmm_ioc_track, range_flags, 64, 4);
FIELD(gmm_ioc_track, reserved, 68, 4);

STRUCT(gmm_ioc_revalidate, 16);
FIELD(gmm_ioc_revalidate, size, 0, 4);
FIELD(gmm_ioc_revalidate, verdict, 4, 4);
FIELD(gmm_ioc_revalidate, handle, 8, 8);

STRUCT(gmm_ioc_untrack, 16);
FIELD(gmm_ioc_untrack, size, 0, 4);
FIELD(gmm_ioc_untrack, reserved, 4, 4);
FIELD(gmm_ioc_untrack, handle, 8, 8);

STRUCT(gmm_ioc_relabel, 48);
FIELD(gmm_ioc_relabel, size, 0, 4);
FIELD(gmm_ioc_relabel, reserved, 4, 4);
FIELD(gmm_ioc_relabel, handle, 8, 8);
FIELD(gmm_ioc_relabel, label, 16, 32);

PIN(__builtin_strcmp(GMM_FAMILY_NAME, "gmm"), 0);
PIN(GMM_FAMILY_VERSION, 1);

PIN(GMM_CAUSE_UNMAP, 0);
PIN(GMM_CAUSE_REPLACE, 1);
PIN(GMM_CAUSE_EXIT, 2);

PIN(GMM_CMD_TOTALS_GET, 1);
PIN(GMM_CMD_CONTEXT_GET, 2);
PIN(GMM_CMD_RANGE_GET, 3);
PIN(GMM_CMD_SUBSCRIBE, 4);
PIN(GMM_CMD_STALE, 5);
PIN(GMM_CMD_DROPPED, 6);

PIN(GMM_A_PAD, 1);
PIN(GMM_A_PID, 2);
PIN(GMM_A_UID, 3);
PIN(GMM_A_COMM, 4);
PIN(GMM_A_CONTEXT, 5);
PIN(GMM_A_CONTEXTS, 6);
PIN(GMM_A_RANGES, 7);
PIN(GMM_A_PINNED_BYTES, 8);
PIN(GMM_A_WATCHED_BYTES, 9);
PIN(GMM_A_REVALIDATIONS, 10);
PIN(GMM_A_STALE_UNMAP, 11);
PIN(GMM_A_STALE_REPLACE, 12);
PIN(GMM_A_SLOT, 13);
PIN(GMM_A_GENERATION, 14);
PIN(GMM_A_STATE, 15);
PIN(GMM_A_FLAGS, 16);
PIN(GMM_A_ADDR, 17);
PIN(GMM_A_LENGTH, 18);
PIN(GMM_A_LABEL, 19);
PIN(GMM_A_CAUSE, 20);
PIN(GMM_A_DROPPED, 21);
