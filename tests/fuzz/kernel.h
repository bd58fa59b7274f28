/* SPDX-License-Identifier: GPL-2.0 */
/* The host kernel that a seed names. */
#ifndef FUZZ_KERNEL_H
#define FUZZ_KERNEL_H

#include "fuzz.h"

struct idle_args {
	void *dst;
	const void *src;
};

static inline void never_run(const void *args, uint64_t begin, uint64_t end)
{
	abort();
}

static inline struct gmm_kernel *register_idle(struct gmm *gmm)
{
	static const struct gmm_param params[] = { { 0, GMM_WRITE, GMM_U32 },
						   { sizeof(void *), GMM_READ } };
	struct gmm_kernel *kernel;

	if (gmm_kernel_register(gmm,
				GMM_OPTS(gmm_kernel_def, .name = "idle", .host = never_run,
					 .args_size = sizeof(struct idle_args), .params = params,
					 .nr_params = 2),
				&kernel))
		abort();
	return kernel;
}

#endif /* FUZZ_KERNEL_H */
