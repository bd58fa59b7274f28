// SPDX-License-Identifier: GPL-2.0
/* Mapped and streaming loads. */
#include "scenario.h"

static void save_two(struct rig *rig)
{
	must(gmm_save(rig->gmm, "in/two",
		      LIST(NAMES("a", "b"), patterned(rig, BYTES, GMM_HOST, 1),
			   patterned(rig, BYTES, GMM_HOST, 2)),
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC)));
}

SCENARIO(mapping, .prepare = save_two, .flags = HOST_ONLY)
{
	struct gmm_list *list;

	TRY(gmm_load(rig->gmm, "in/two", GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_MAP), &list));
	CHECK(holds_pattern(rig, &list->tensors[1], 2));
	DO(gmm_list_release(list));
}

/* A loader that has failed stays so, so all of it is tried again. */
static int take_first_batch(struct rig *rig, const struct gmm_checkpoint *file,
			    struct gmm_list **out)
{
	struct gmm_loader *loader = NULL;
	int ret = gmm_loader_open(rig->gmm, file, NULL, NULL, &loader) ?:
			  gmm_loader_next(loader, -1, out);

	gmm_loader_close(loader);
	return ret;
}

SCENARIO(streaming, .prepare = save_two, .flags = HOST_ONLY)
{
	struct gmm_checkpoint *file;
	struct gmm_list *list = NULL;

	must(gmm_checkpoint_open("in/two", &file));
	TRY(take_first_batch(rig, file, &list));
	CHECK(list && list->count == 2 && holds_pattern(rig, &list->tensors[1], 2));
	DO(gmm_list_release(list));
	gmm_checkpoint_close(file);
}
