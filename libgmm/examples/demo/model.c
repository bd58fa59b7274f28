// SPDX-License-Identifier: MIT
/* Generates a small model, for when the demo is given none. */
#include "demo.h"

#define WIDTH 256

void demo_model(struct demo *demo, char **args)
{
	static const char *const names[] = { "embed.weight", "linear.weight", "linear.bias" };
	static const int64_t shapes[][2] = { { 1000, WIDTH }, { WIDTH, WIDTH }, { WIDTH } };
	struct gmm_tensor tensors[3];
	unsigned short seed[3] = {};

	for (size_t i = 0; i < 3; i++) {
		float *values;

		check(gmm_tensor_alloc(demo->gmm, GMM_F32, shapes[i][1] ? 2 : 1, shapes[i], NULL,
				       &tensors[i]));
		check(gmm_address(demo->gmm, tensors[i].id, (void **)&values));
		for (uint64_t j = 0; j < gmm_tensor_count(&tensors[i]); j++)
			values[j] = erand48(seed) - 0.5;
		check(gmm_touch(demo->gmm, tensors[i].id));
	}
	check(gmm_save(demo->gmm, args[0], &(struct gmm_list){ 3, tensors, names }, NULL));
}
