// SPDX-License-Identifier: GPL-2.0
/* The examples of checkpoints and the shared cache. Element i of each tensor of model/ is i. */
#include "harness.h"

static float fifth_norm(const struct gmm_list *model)
{
	return element(gmm_list_find(model, "norm.weight"), 5);
}

EXAMPLE(load_save)
{
#include "load_save.inc"
	assert(fifth_norm(loaded("copy.safetensors")) == 5);
	assert(fifth_norm(loaded("checkpoint/")) == 5);
}

EXAMPLE(parts)
{
#include "parts.inc"
	assert(list->count == 2 && list->tensors[0].dtype == GMM_BF16);
	assert(list->tensors[0].shape[1] == 2048 && element(&list->tensors[0], 2048) == 4096);
}

static void overwrite(const struct gmm_list *model, float value)
{
	check(gmm_fill(stream, gmm_list_find(model, "norm.weight"), &value));
}

EXAMPLE(swap)
{
	struct gmm_list *model = loaded("model/");

	overwrite(model, 0);
#include "swap.inc"
	assert(fifth_norm(model) == 5);
}

EXAMPLE(async)
{
	struct gmm_list *model = loaded("model/");

	overwrite(model, 7);
#define train_on() overwrite(model, 8)
#include "async.inc"
	assert(fifth_norm(loaded("checkpoint/")) == 7);
}

static void compute(float *row, int index)
{
	for (int i = 0; i < 256; i++)
		row[i] = index;
}

EXAMPLE(writer)
{
#include "writer.inc"
	assert(element(loaded("table.safetensors")->tensors, 999 * 256) == 999);
}

EXAMPLE(attach)
{
#define serve(model) assert(fifth_norm(model) == 5)
#include "attach.inc"
	assert(info.outcome != GMM_SHARED_BYPASSED);
}
