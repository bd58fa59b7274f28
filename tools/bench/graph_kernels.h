/* SPDX-License-Identifier: MIT */
#ifndef BENCH_GRAPH_KERNELS_H
#define BENCH_GRAPH_KERNELS_H

#include <libgmm/kernel.h>

struct accumulate_args {
	uint32_t *sum;
	const uint32_t *term;
};

#ifndef __CUDACC__
#include <libgmm.h>

GMM_KERNEL_DECLARE(bench_accumulate);

/* @image may be NULL on the host backend. */
static inline int register_accumulate(struct gmm *gmm, const void *image, size_t image_size,
				      struct gmm_kernel **out)
{
	static const struct gmm_param params[] = {
		{ offsetof(struct accumulate_args, sum), GMM_WRITE, GMM_U32 },
		{ offsetof(struct accumulate_args, term), GMM_READ, GMM_U32 },
	};

	return gmm_kernel_register(gmm,
				   GMM_OPTS(gmm_kernel_def, .name = "bench_accumulate",
					    .host = bench_accumulate, .image = image,
					    .image_size = image_size,
					    .args_size = sizeof(struct accumulate_args),
					    .params = params, .nr_params = 2),
				   out);
}
#endif

#endif /* BENCH_GRAPH_KERNELS_H */
