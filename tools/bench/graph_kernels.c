// SPDX-License-Identifier: MIT
#include "graph_kernels.h"

GMM_KERNEL(bench_accumulate, struct accumulate_args, args, i)
{
	args->sum[i] += args->term[i];
}
