// SPDX-License-Identifier: GPL-2.0
/* An input is the index in the folder "model", which has shards of several checkpoints. */
#include "fuzz.h"

#define INDEX "model/model.safetensors.index.json"

static struct gmm *gmm;

/* Each tensor comes from the file that the index names. */
static void check_map(const struct gmm_checkpoint *checkpoint, const uint8_t *data, size_t size)
{
	json_t *index = json_loadb((const char *)data, size, 0, NULL), *file;
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *name;
	size_t at;

	json_object_foreach(json_object_get(index, "weight_map"), name, file) {
		CHECK(!gmm_checkpoint_find(checkpoint, name, &at));
		CHECK(!gmm_checkpoint_entry(checkpoint, at, &entry));
		CHECK(!strncmp(entry.file, "model/", strlen("model/")) &&
		      !strstr(entry.file, "/../"));
		CHECK(!strcmp(entry.file + strlen("model/"), json_string_value(file)));
	}
	json_decref(index);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	gmm = open_context("host");
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct gmm_checkpoint *checkpoint;

	put_file(INDEX, data, size);
	if (!refused(gmm_checkpoint_open("model", &checkpoint)))
		gmm_checkpoint_close(checkpoint);
	if (refused(gmm_checkpoint_open(INDEX, &checkpoint)))
		return 0;
	free(list_checkpoint(checkpoint).at);
	check_map(checkpoint, data, size);
	use_checkpoint(gmm, checkpoint);
	gmm_checkpoint_close(checkpoint);
	return 0;
}
