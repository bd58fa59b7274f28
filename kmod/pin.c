// SPDX-License-Identifier: GPL-2.0
/*
 * A pin is the pages that a range mapped when it was tracked. While it lasts
 * they can be neither recycled nor moved, so finding one of them at its address
 * proves that the storage is the same. Nothing is read or written through it.
 *
 * A pin never changes. It is counted so that a comparison, which may wait in a
 * page fault for as long as the process likes, holds no lock.
 *
 * Addresses here are page-aligned and belong to current->mm.
 *
 * Pins are summed over the user's processes, as io_uring's are, and charged by base pages, as
 * iommufd's are.
 */
#include <linux/cred.h>
#include <linux/hugetlb.h>
#include <linux/magic.h>
#include <linux/mm.h>
#include <linux/sched/signal.h>
#include <linux/sched/user.h>
#include <linux/slab.h>

#include "compat.h"
#include "pin.h"

/* Pages handled between chances to reschedule or be killed. */
#define GMM_PIN_BATCH 4096UL
#define GMM_COMPARE_BATCH 64UL

/**
 * struct gmm_pin - pinned pages and their charge
 * @refs: The range's, and one for each comparison under way
 * @mm: Shows the charge in VmPin. The range's context keeps it alive.
 * @payer: Whose user was charged, or NULL if exempt from the limit
 * @start: The address of the first page
 * @npages: The length of @pages
 * @pages: The pages
 */
struct gmm_pin {
	refcount_t refs;
	struct mm_struct *mm;
	const struct cred *payer;
	unsigned long start;
	unsigned long npages;
	struct page *pages[];
};

/* MAP_ANONYMOUS | MAP_HUGETLB has a file too, but one that nobody else can write. */
static bool gmm_vma_is_anonymous(struct vm_area_struct *vma)
{
	if (!is_vm_hugetlb_page(vma))
		return vma_is_anonymous(vma);
	return !file_inode(vma->vm_file)->i_nlink &&
	       !strcmp(vma->vm_file->f_path.dentry->d_name.name, HUGETLB_ANON_FILE);
}

/* Not every kernel lets a module call shmem_mapping(). A device's node may be on tmpfs too. */
static bool gmm_vma_is_tmpfs(struct vm_area_struct *vma)
{
	struct inode *inode = vma->vm_file ? vma->vm_file->f_mapping->host : NULL;

	return inode && S_ISREG(inode->i_mode) && inode->i_sb->s_magic == TMPFS_MAGIC;
}

/*
 * A private page is only the process's own once it has been written, so it must
 * be pinned for writing; on a file that would copy it and hide later writes to
 * the file. A long pin on a disk file's pages gets in the file system's way.
 */
static bool gmm_vma_is_pinnable(struct vm_area_struct *vma)
{
	if (vma->vm_flags & (VM_IO | VM_PFNMAP | VM_MIXEDMAP))
		return false;
	if (vma->vm_flags & VM_MAYSHARE)
		return is_vm_hugetlb_page(vma) || gmm_vma_is_tmpfs(vma);
	return (vma->vm_flags & VM_WRITE) && gmm_vma_is_anonymous(vma);
}

/**
 * gmm_survey() - look at the mappings under a range
 * @start: First address
 * @end: Just past the last
 * @survey: Output
 *
 * Return: 0, -EFAULT if there is a hole, or -EINTR.
 */
int gmm_survey(unsigned long start, unsigned long end, struct gmm_survey *survey)
{
	*survey = (struct gmm_survey){ .pinnable = true };

	if (mmap_read_lock_killable(current->mm))
		return -EINTR;
	while (start < end) {
		struct vm_area_struct *vma = find_vma(current->mm, start);

		if (!vma || vma->vm_start > start)
			break;
		start = vma->vm_end;

		if (!gmm_vma_is_pinnable(vma))
			survey->pinnable = false;
		if (vma->vm_flags & VM_MAYSHARE)
			survey->has_shared = true;
		else
			survey->has_private = true;
	}
	mmap_read_unlock(current->mm);

	return start < end ? -EFAULT : 0;
}

/* The limit is on the user, as for io_uring and iommufd, so that forking does not multiply it. */
static const struct cred *gmm_charge(unsigned long npages)
{
	unsigned long limit = rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT;
	atomic_long_t *locked = &current_user()->locked_vm;
	long old = atomic_long_read(locked);

	if (ns_capable_noaudit(&init_user_ns, CAP_IPC_LOCK))
		return NULL;
	do {
		if (old + npages > limit)
			return ERR_PTR(-EDQUOT);
	} while (!atomic_long_try_cmpxchg(locked, &old, old + npages));
	return get_current_cred();
}

static void gmm_refund(const struct cred *payer, unsigned long npages)
{
	if (!payer)
		return;
	atomic_long_sub(npages, &payer->user->locked_vm);
	put_cred(payer);
}

static void gmm_unpin_pages(struct page **pages, unsigned long npages)
{
	unsigned long done;

	for (done = 0; done < npages; done += GMM_PIN_BATCH) {
		unpin_user_pages(pages + done, min(npages - done, GMM_PIN_BATCH));
		cond_resched();
	}
}

static int gmm_pin_pages(struct gmm_pin *pin, unsigned int flags)
{
	unsigned long done = 0;
	int ret;

	while (done < pin->npages) {
		if (fatal_signal_pending(current))
			ret = -EINTR;
		else
			ret = pin_user_pages_fast(pin->start + done * PAGE_SIZE,
						  min(pin->npages - done, GMM_PIN_BATCH), flags,
						  pin->pages + done);
		if (ret <= 0) {
			gmm_unpin_pages(pin->pages, done);
			return ret == -EINTR || ret == -ENOMEM ? ret : -EFAULT;
		}
		done += ret;
		cond_resched();
	}
	return 0;
}

/**
 * gmm_pin_create() - charge for a range's pages, fault them in and pin them
 * @start: First address
 * @end: Just past the last
 * @write: Break copy-on-write first
 *
 * Return: The pin; or -EDQUOT over RLIMIT_MEMLOCK, -EFAULT if a page cannot be
 * pinned, -ENOMEM or -EINTR.
 */
struct gmm_pin *gmm_pin_create(unsigned long start, unsigned long end, bool write)
{
	unsigned long npages = (end - start) >> PAGE_SHIFT;
	const struct cred *payer;
	struct gmm_pin *pin;
	int ret;

	payer = gmm_charge(npages);
	if (IS_ERR(payer))
		return ERR_CAST(payer);

	pin = kvmalloc(struct_size(pin, pages, npages), GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!pin) {
		ret = -ENOMEM;
		goto err_refund;
	}
	refcount_set(&pin->refs, 1);
	pin->mm = current->mm;
	pin->payer = payer;
	pin->start = start;
	pin->npages = npages;

	ret = gmm_pin_pages(pin, FOLL_LONGTERM | (write ? FOLL_WRITE : 0));
	if (ret)
		goto err_free;
	atomic64_add(npages, &pin->mm->pinned_vm);
	return pin;

err_free:
	kvfree(pin);
err_refund:
	gmm_refund(payer, npages);
	return ERR_PTR(ret);
}

/* Like gmm_pin_put(), this accepts NULL. */
struct gmm_pin *gmm_pin_get(struct gmm_pin *pin)
{
	if (pin)
		refcount_inc(&pin->refs);
	return pin;
}

/* May sleep, and may run in any task. */
void gmm_pin_put(struct gmm_pin *pin)
{
	if (!pin || !refcount_dec_and_test(&pin->refs))
		return;

	gmm_unpin_pages(pin->pages, pin->npages);
	gmm_refund(pin->payer, pin->npages);
	atomic64_sub(pin->npages, &pin->mm->pinned_vm);
	kvfree(pin);
}

/* Returns how many pages at @addr are in the page table and as expected, or -ESTALE. */
static int gmm_compare_present(unsigned long addr, struct page *const *expected, int npages)
{
	struct page *found[GMM_COMPARE_BATCH];
	bool same = true;
	int i;

	npages = max(get_user_pages_fast_only(addr, npages, 0, found), 0);
	for (i = 0; i < npages; i++) {
		same &= found[i] == expected[i];
		put_page(found[i]);
	}
	return same ? npages : -ESTALE;
}

/* Returns 1 if a read of @addr would find the @expected page, or else an error. */
static int gmm_compare_absent(unsigned long addr, struct page *expected)
{
	struct mm_struct *mm = current->mm;
	struct page *found;
	int locked = 1;
	long ret;

	/* It was cut from its file. A fault would only fill the hole again. */
	if (!READ_ONCE(page_folio(expected)->mapping))
		return -ESTALE;

	/* Forced and remote, so that neither PROT_NONE nor a protection key hides the page. */
	if (mmap_read_lock_killable(mm))
		return -EINTR;
	ret = get_user_pages_remote(mm, addr, 1, FOLL_FORCE, &found, &locked);
	if (locked)
		mmap_read_unlock(mm);
	if (ret != 1)
		return ret == -EINTR || ret == -ENOMEM ? ret : -ESTALE;

	put_page(found);
	return found == expected ? 1 : -ESTALE;
}

/**
 * gmm_pin_compare() - see whether addresses still map the pinned pages
 * @pin: The pin
 * @start: First address, within the pin
 * @end: Just past the last, within the pin
 *
 * Return: 0 if they all do, -ESTALE if one does not, -ENOMEM or -EINTR.
 */
int gmm_pin_compare(const struct gmm_pin *pin, unsigned long start, unsigned long end)
{
	while (start < end) {
		struct page *const *expected = &pin->pages[(start - pin->start) >> PAGE_SHIFT];
		int npages = min((end - start) >> PAGE_SHIFT, GMM_COMPARE_BATCH);

		if (fatal_signal_pending(current))
			return -EINTR;
		npages = gmm_compare_present(start, expected, npages);
		if (!npages)
			npages = gmm_compare_absent(start, *expected);
		if (npages < 0)
			return npages;
		start += npages * PAGE_SIZE;
		cond_resched();
	}
	return 0;
}
