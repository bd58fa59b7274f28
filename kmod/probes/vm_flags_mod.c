// SPDX-License-Identifier: GPL-2.0
/* Is vm_flags changed through accessors? */
#include <linux/mm.h>

static __maybe_unused void probe(struct vm_area_struct *vma)
{
	vm_flags_mod(vma, VM_DONTCOPY, VM_MAYWRITE);
}
