// SPDX-License-Identifier: MIT
/* gmm_check_access(), for code that accesses gmm's memory by address. */
#include "storage/subrange.h"
#include "stream/job.h"

static int check_range(struct job *job, gmm_id id, uint64_t addr, size_t size, uint32_t access)
{
	struct resolved_operand whole;
	int ret = job_hold(job, id, 0, 0, &whole);

	if (ret || access == GMM_WRITE)
		return ret ?: storage_check_writable(whole.storage);
	return job_add_read(job, whole.storage, addr, size, false) ?: job_check_reads(job);
}

int gmm_check_access(struct gmm *gmm, const void *addr, size_t size, uint32_t access)
{
	int ret = context_check(gmm);
	struct job *job;
	gmm_id id;

	if (!ret && access > GMM_READ)
		return fail(-EINVAL, "invalid access %u; choose GMM_READ or GMM_WRITE", access);
	if (ret || !size || !subrange_find_parent(gmm, addr, size, &id))
		return ret;
	if (!id)
		return fail(-EFAULT, "%zu bytes at %p are not within one live storage", size, addr);
	ret = job_create(gmm, NULL, &job);
	if (ret)
		return ret;
	ret = check_range(job, id, (uintptr_t)addr, size, access);
	job_put(job);
	return ret;
}
