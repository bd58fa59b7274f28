// SPDX-License-Identifier: GPL-2.0
/* Preloaded, it puts each allocation of 256 bytes in the middle of the one before. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include <libgmm.h>

int gmm_alloc(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *opts, gmm_id *out)
{
	typeof(gmm_alloc) *real = dlsym(RTLD_NEXT, "gmm_alloc");
	static char *middle;
	void *addr;
	int ret;

	if (size == 256)
		return gmm_adopt(gmm, middle, size, NULL, out);
	ret = real(gmm, size, opts, out);
	if (!ret && !gmm_address(gmm, *out, &addr))
		middle = (char *)addr + size / 2;
	return ret;
}
