// SPDX-License-Identifier: GPL-2.0
/* The files of torch.save. */
#include "../lib/torch_zip.h"
#include "scenario.h"

static void write_inputs(struct rig *rig)
{
	write_torch_zip("in/views.pt", PICKLED(TORCH_VIEWS), true);
	write_torch_legacy("in/objects.pt", PICKLED(TORCH_OBJECTS));
}

SCENARIO(a_zip_of_torch_save_is_verified_and_read, .prepare = write_inputs, .flags = HOST_ONLY)
{
	struct gmm_checkpoint *file;
	float values[2];
	size_t index;

	TRY(gmm_checkpoint_open("in/views.pt", &file));
	TRY(gmm_checkpoint_verify(rig->gmm, file, NULL));
	TRY(gmm_checkpoint_find(file, "t", &index));
	TRY(gmm_checkpoint_read(file, index, 0, values, sizeof(values), 0));
	CHECK(values[0] == 100 && values[1] == 106);
	gmm_checkpoint_close(file);
}

SCENARIO(a_legacy_file_names_what_is_unsupported, .prepare = write_inputs, .flags = HOST_ONLY)
{
	struct gmm_checkpoint *file;
	const char *key, *value;

	TRY(gmm_checkpoint_open("in/objects.pt", &file));
	TRY(gmm_checkpoint_metadata(file, 0, &key, &value, NULL));
	CHECK(!strcmp(value, "\"2\" is a quantised tensor"));
	gmm_checkpoint_close(file);
}
