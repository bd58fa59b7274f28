// SPDX-License-Identifier: MIT
/* Built by nvcc, into the image kernels_image. */
#include "device/convert.h"
#include "device/cuda/kernels.h"

GMM_KERNEL(gmm_cast_bf16, struct cast_args, args, i)
{
	args->dst[i] = bf16_from_element(args->src, i, args->from);
}

GMM_KERNEL(gmm_fill_elements, struct fill_args, args, i)
{
	store_element(args->dst, i, args->element, args->width);
}
