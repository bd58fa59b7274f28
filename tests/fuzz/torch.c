// SPDX-License-Identifier: GPL-2.0
/* An input is a file of torch.save. The legacy format lets a pickle change its length. */
#include "fuzz.h"

#define TENSORS_MAX 256

static struct gmm *gmm;

/* A view must give the same bytes in pieces that split its elements as it does at once. */
static void read_in_pieces(const struct gmm_checkpoint *checkpoint, size_t index, size_t size)
{
	char *whole = malloc(size), *pieces = malloc(size);

	CHECK(!gmm_checkpoint_read(checkpoint, index, 0, whole, size, 0));
	for (size_t at = 0, piece; at < size; at += piece) {
		piece = size - at < size / 7 + 3 ? size - at : size / 7 + 3;
		CHECK(!gmm_checkpoint_read(checkpoint, index, at, pieces + at, piece, 0));
	}
	CHECK(!memcmp(whole, pieces, size));
	free(whole);
	free(pieces);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	gmm = open_context("host");
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct gmm_entry entry = { .size = sizeof(entry) }, base = { .size = sizeof(base) };
	struct gmm_checkpoint *checkpoint;
	size_t count = 0;

	if (refused(gmm_checkpoint_open_memory(data, size, &checkpoint)))
		return 0;
	free(list_checkpoint(checkpoint).at);
	for (; count < TENSORS_MAX && !gmm_checkpoint_entry(checkpoint, count, &entry); count++) {
		CHECK(!gmm_checkpoint_entry(checkpoint, entry.data_index, &base));
		CHECK(!base.view_of && !strcmp(base.name, entry.view_of ?: entry.name));
		CHECK(base.file_offset <= size && base.bytes <= size - base.file_offset);
		if (entry.view_of && entry.bytes && entry.bytes <= DATA_MAX / 64)
			read_in_pieces(checkpoint, count, entry.bytes);
	}
	if (count < TENSORS_MAX)
		use_checkpoint(gmm, checkpoint);
	gmm_checkpoint_close(checkpoint);
	return 0;
}
