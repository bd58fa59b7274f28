/* SPDX-License-Identifier: GPL-2.0 */
#ifndef GMM_TABLE_H
#define GMM_TABLE_H

#include <linux/mm_types.h>
#include <linux/wait.h>
#include <linux/xarray.h>

#include <linux/gmm.h>

#define GMM_MAX_RANGES (1U << 20)
#define GMM_MAX_GENERATION GMM_SLOT_GENERATION(U64_MAX)

/**
 * struct gmm_table - the memory that a process maps read-only
 * @pages: Its pages, by offset. Each is made on first use and stays to the end.
 * @header: In page 0
 * @ring: Page 1
 * @wait: Woken when the epoch moves
 */
struct gmm_table {
	struct xarray pages;
	struct gmm_table_header *header;
	u32 *ring;
	wait_queue_head_t wait;
};

static inline u64 gmm_slot_word(u32 index, u64 generation, enum gmm_slot_state state)
{
	return (generation << GMM_SLOT_INDEX_BITS | index) << GMM_SLOT_STATE_BITS | state;
}

static inline u64 gmm_table_epoch(const struct gmm_table *table)
{
	return READ_ONCE(table->header->epoch);
}

int gmm_table_init(struct gmm_table *table);
void gmm_table_destroy(struct gmm_table *table);
void gmm_table_describe(struct gmm_ioc_info *info);
int gmm_table_mmap(struct gmm_table *table, struct vm_area_struct *vma);
u64 *gmm_table_slot(struct gmm_table *table, u32 index);
void gmm_table_store(struct gmm_table *table, u64 *slot, u64 word);

#endif /* GMM_TABLE_H */
