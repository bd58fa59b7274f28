// SPDX-License-Identifier: GPL-2.0
/*
 * The table: a page for the header, a page for the ring, then the slots. A page
 * exists once a slot in it has been used or the process has read it.
 *
 * The process cannot write here, so the module trusts what it reads back: a
 * slot's word is the only record of its generation and state. All ordering
 * against the process's lock-free reads is in gmm_table_store().
 */
#include <linux/mm.h>
#include <linux/poll.h>

#include "compat.h"
#include "table.h"

enum {
	GMM_HEADER_PAGE,
	GMM_RING_PAGE,
	GMM_FIRST_SLOT_PAGE
};

#define GMM_RING_ENTRIES (PAGE_SIZE / sizeof(u32))
#define GMM_SLOTS_PER_PAGE (PAGE_SIZE / sizeof(u64))
#define GMM_TABLE_PAGES (GMM_FIRST_SLOT_PAGE + GMM_MAX_RANGES / GMM_SLOTS_PER_PAGE)

static_assert(BITS_PER_LONG == 64, "a slot's word is stored in one access");
static_assert(GMM_MAX_RANGES <= 1U << GMM_SLOT_INDEX_BITS);

/* Returns NULL if there is no memory. */
static void *gmm_table_page(struct gmm_table *table, pgoff_t offset)
{
	struct page *page = xa_load(&table->pages, offset);
	struct page *old;

	if (page)
		return page_address(page);

	page = alloc_page(GMM_GFP_MAPPED | __GFP_ZERO);
	if (!page)
		return NULL;
	old = xa_cmpxchg(&table->pages, offset, NULL, page, GFP_KERNEL_ACCOUNT);
	if (!old)
		return page_address(page);

	put_page(page);
	return xa_is_err(old) ? NULL : page_address(old);
}

int gmm_table_init(struct gmm_table *table)
{
	xa_init_flags(&table->pages, XA_FLAGS_ACCOUNT);
	init_waitqueue_head(&table->wait);

	table->header = gmm_table_page(table, GMM_HEADER_PAGE);
	table->ring = gmm_table_page(table, GMM_RING_PAGE);
	if (!table->header || !table->ring) {
		gmm_table_destroy(table);
		return -ENOMEM;
	}
	return 0;
}

void gmm_table_destroy(struct gmm_table *table)
{
	unsigned long offset;
	struct page *page;

	xa_for_each(&table->pages, offset, page)
		put_page(page);
	xa_destroy(&table->pages);
}

void gmm_table_describe(struct gmm_ioc_info *info)
{
	info->max_ranges = GMM_MAX_RANGES;
	info->ring_entries = GMM_RING_ENTRIES;
	info->table_size = GMM_TABLE_PAGES * PAGE_SIZE;
	info->ring_offset = GMM_RING_PAGE * PAGE_SIZE;
	info->slots_offset = GMM_FIRST_SLOT_PAGE * PAGE_SIZE;
}

/**
 * gmm_table_slot() - find a slot's word, making its page if need be
 * @table: The table
 * @index: Below GMM_MAX_RANGES
 *
 * Return: The word, good for the table's life, or NULL if there is no memory.
 */
u64 *gmm_table_slot(struct gmm_table *table, u32 index)
{
	u64 *slots = gmm_table_page(table, GMM_FIRST_SLOT_PAGE + index / GMM_SLOTS_PER_PAGE);

	return slots ? &slots[index % GMM_SLOTS_PER_PAGE] : NULL;
}

/**
 * gmm_table_store() - set a slot's word, and announce it if it is suspect or stale
 * @table: The table
 * @slot: From gmm_table_slot()
 * @word: Its new value
 *
 * Context: Does not sleep. The caller excludes other stores to @table.
 */
void gmm_table_store(struct gmm_table *table, u64 *slot, u64 word)
{
	enum gmm_slot_state state = GMM_SLOT_STATE(word);
	u64 epoch = table->header->epoch;

	/* Pairs with the acquiring load of a check. */
	smp_store_release(slot, word);
	if (state != GMM_SLOT_SUSPECT && state != GMM_SLOT_STALE)
		return;

	/* A reader that sees this entry overwritten also sees the epoch that tells it so. */
	smp_store_release(&table->ring[epoch % GMM_RING_ENTRIES], GMM_SLOT_INDEX(word));
	/* A reader that sees this epoch also sees the entry and the word. */
	smp_store_release(&table->header->epoch, epoch + 1);
	wake_up_interruptible_poll(&table->wait, EPOLLIN | EPOLLRDNORM);
}

static vm_fault_t gmm_table_fault(struct vm_fault *vmf)
{
	void *page = gmm_table_page(vmf->vma->vm_private_data, vmf->pgoff);

	if (!page)
		return VM_FAULT_OOM;
	vmf->page = virt_to_page(page);
	get_page(vmf->page);
	return 0;
}

static const struct vm_operations_struct gmm_table_vm_ops = {
	.fault = gmm_table_fault,
};

/* The mapping holds the file, and so the table. */
int gmm_table_mmap(struct gmm_table *table, struct vm_area_struct *vma)
{
	if (!(vma->vm_flags & VM_MAYSHARE) || vma->vm_pgoff || vma_pages(vma) > GMM_TABLE_PAGES)
		return -EINVAL;
	if (vma->vm_flags & (VM_WRITE | VM_EXEC))
		return -EACCES;

	/*
	 * The table says nothing about a child's memory, so a child does not get it.
	 * VM_IO keeps MADV_DOFORK from undoing that, and mlockall() from filling it.
	 */
	vm_flags_mod(vma, VM_IO | VM_DONTCOPY | VM_DONTEXPAND | VM_DONTDUMP,
		     VM_MAYWRITE | VM_MAYEXEC);
	vma->vm_ops = &gmm_table_vm_ops;
	vma->vm_private_data = table;
	return 0;
}
