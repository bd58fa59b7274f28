// SPDX-License-Identifier: MIT
/* Tells gmm where each kernel's pointers are, and which of them it writes through. */
#include <libgmm/kernel.h>

#include "gpt2.h"

GMM_KERNEL_DECLARE(gpt2_embed);
GMM_KERNEL_DECLARE(gpt2_norm);
GMM_KERNEL_DECLARE(gpt2_multiply);
GMM_KERNEL_DECLARE(gpt2_reduce);
GMM_KERNEL_DECLARE(gpt2_append);
GMM_KERNEL_DECLARE(gpt2_score);
GMM_KERNEL_DECLARE(gpt2_softmax);
GMM_KERNEL_DECLARE(gpt2_mix);
GMM_KERNEL_DECLARE(gpt2_logits);
GMM_KERNEL_DECLARE(gpt2_shortlist);
GMM_KERNEL_DECLARE(gpt2_pick);
extern const char kernels_image[], kernels_image_end[];

/* The access and the dtype come from the pointer's type, so they cannot disagree with it. */
/* clang-format off */
#define PARAM(kernel, field) {								\
	offsetof(struct kernel##_args, field),						\
	_Generic((struct kernel##_args){}.field,					\
		 float *: GMM_WRITE, int32_t *: GMM_WRITE, default: GMM_READ),		\
	_Generic(*(struct kernel##_args){}.field, float: GMM_F32, int32_t: GMM_I32),	\
}

#define KERNEL(kernel, least, ...) {							\
	.size = sizeof(struct gmm_kernel_def),						\
	.name = "gpt2_" #kernel,							\
	.host = gpt2_##kernel,								\
	.args_size = sizeof(struct kernel##_args),					\
	.params = (const struct gmm_param[]){ __VA_ARGS__ },				\
	.nr_params = sizeof((struct gmm_param[]){ __VA_ARGS__ }) / sizeof(struct gmm_param), \
	.grain = (least),								\
}
/* clang-format on */

/* Where each index is a lot of work, a small grain lets the host's threads share a launch. */
static const struct gmm_kernel_def defs[NR_KERNELS] = {
	[EMBED] = KERNEL(embed, 0, PARAM(embed, x), PARAM(embed, tokens), PARAM(embed, positions),
			 PARAM(embed, token), PARAM(embed, position)),
	[NORM] = KERNEL(norm, 0, PARAM(norm, y), PARAM(norm, x), PARAM(norm, weight),
			PARAM(norm, bias)),
	[MULTIPLY] = KERNEL(multiply, 128, PARAM(multiply, partial), PARAM(multiply, x),
			    PARAM(multiply, weight)),
	[REDUCE] = KERNEL(reduce, 0, PARAM(reduce, y), PARAM(reduce, partial), PARAM(reduce, bias)),
	[APPEND] = KERNEL(append, 0, PARAM(append, cache), PARAM(append, row),
			  PARAM(append, position)),
	[SCORE] = KERNEL(score, 2048, PARAM(score, scores), PARAM(score, query), PARAM(score, keys),
			 PARAM(score, position)),
	[SOFTMAX] = KERNEL(softmax, 0, PARAM(softmax, scores), PARAM(softmax, position)),
	[MIX] = KERNEL(mix, 8, PARAM(mix, y), PARAM(mix, scores), PARAM(mix, values),
		       PARAM(mix, position)),
	[LOGITS] =
		KERNEL(logits, 128, PARAM(logits, logits), PARAM(logits, x), PARAM(logits, tokens)),
	[SHORTLIST] = KERNEL(shortlist, 0, PARAM(shortlist, best), PARAM(shortlist, logits)),
	[PICK] = KERNEL(pick, 0, PARAM(pick, next), PARAM(pick, position), PARAM(pick, best),
			PARAM(pick, logits)),
};

void kernels_register(struct gpt2 *gpt2)
{
	for (size_t i = 0; i < NR_KERNELS; i++) {
		struct gmm_kernel_def def = defs[i];

#ifdef HAVE_IMAGE
		def.image = kernels_image;
		def.image_size = (uintptr_t)kernels_image_end - (uintptr_t)kernels_image;
#endif
		check(gmm_kernel_register(gpt2->gmm, &def, &gpt2->kernels[i]));
	}
}
