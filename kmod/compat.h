/* SPDX-License-Identifier: GPL-2.0 */
/* Gives older kernels the newer interfaces. Kbuild makes the probes' headers. */
#ifndef GMM_COMPAT_H
#define GMM_COMPAT_H

#include <linux/mm.h>

#include "probes/exec_state.h"
#include "probes/gup_remote_vmas.h"
#include "probes/page_kmemcg.h"
#include "probes/vm_flags_mod.h"

#ifdef GMM_HAVE_GUP_REMOTE_VMAS
#define get_user_pages_remote(mm, start, nr_pages, flags, pages, locked) \
	get_user_pages_remote(mm, start, nr_pages, flags, pages, NULL, locked)
#endif

/* For a page that a process will map. Mapping one that is marked as charged would corrupt it. */
#ifdef GMM_HAVE_PAGE_KMEMCG
#define GMM_GFP_MAPPED GFP_KERNEL
#else
#define GMM_GFP_MAPPED GFP_KERNEL_ACCOUNT
#endif

#ifndef page_folio
#define page_folio(page) compound_head(page)
#endif

#ifndef GMM_HAVE_VM_FLAGS_MOD
static inline void vm_flags_mod(struct vm_area_struct *vma, vm_flags_t set, vm_flags_t clear)
{
	vma->vm_flags = (vma->vm_flags | set) & ~clear;
}
#endif

#endif /* GMM_COMPAT_H */
