// SPDX-License-Identifier: GPL-2.0
/*
 * An input is the structure of a distributed checkpoint's manifest, then BUNDLE_MARK, and that of
 * its file of values. The file of tensors has several boxes of the tensor "w", some overlapping.
 */
#include <endian.h>

#include "fuzz.h"

#define ROWS 3
#define COLUMNS 4
#define TOKEN "-0-0123456789abcdef0123456789abcdef.safetensors"

#define LIST(items) "[\"list\", [" items "]]"
#define DICT(pairs) "[\"dict\", [" pairs "], null]"
#define STATE(pairs) "{\"version\": 1, \"devices\": {}, \"state\": " DICT(pairs) "}"
#define CHUNK(offsets, sizes) LIST(LIST(offsets) ", " LIST(sizes) ", \"tensors" TOKEN "\"")

/* clang-format off */
static const char seed[] =
	STATE("[\"version\", 1], [\"planner_data\", null], [\"items\", " DICT(
		"[\"step\", " DICT("[\"file\", \"values" TOKEN "\"]") "], [\"w\", " DICT(
			"[\"dtype\", [\"torch.dtype\", \"uint8\"]], [\"size\", " LIST("3, 4") "], "
			"[\"chunks\", " LIST(CHUNK("0, 0", "3, 2") ", " CHUNK("0, 2", "1, 2") ", "
					     CHUNK("1, 2", "2, 2")) "]") "]") "]")
	BUNDLE_MARK STATE("[\"step\", " DICT("[\"value\", 7]") "]");
/* clang-format on */

static struct gmm *gmm;

static void put_safetensors(const char *path, const char *header, const void *data, size_t size)
{
	const uint64_t length = htole64(strlen(header));
	struct bytes file;
	FILE *to = open_memstream(&file.at, &file.size);

	fwrite(&length, sizeof(length), 1, to);
	fputs(header, to);
	fwrite(data, 1, size, to);
	CHECK(!fclose(to));
	put_file(path, file.at, file.size);
	free(file.at);
}

static void put_state(const char *path, const void *text, size_t size)
{
	char header[128];

	snprintf(header, sizeof(header),
		 "{\"libgmm.state\":{\"dtype\":\"U8\",\"shape\":[%zu],\"data_offsets\":[0,%zu]}}",
		 size, size);
	put_safetensors(path, header, text, size);
}

/* Each element is its index in the tensor. */
static void put_chunks(void)
{
	static const int boxes[][4] = { { 0, 0, 3, 2 }, { 0, 2, 1, 2 }, { 1, 2, 2, 2 },
					{ 1, 1, 1, 2 }, { 2, 0, 1, 4 }, { 0, 3, 3, 1 } };
	char header[1024], data[6 * ROWS * COLUMNS];
	int length = 0, size = 0;

	for (size_t i = 0; i < sizeof(boxes) / sizeof(*boxes); i++) {
		const int *box = boxes[i], count = box[2] * box[3];

		length +=
			snprintf(header + length, sizeof(header) - length,
				 "%c\"w@%d,%d\":{\"dtype\":\"U8\",\"shape\":[%d,%d],"
				 "\"data_offsets\":[%d,%d]}",
				 i ? ',' : '{', box[0], box[1], box[2], box[3], size, size + count);
		for (int k = 0; k < count; k++)
			data[size++] =
				(char)((box[0] + k / box[3]) * COLUMNS + box[1] + k % box[3]);
	}
	snprintf(header + length, sizeof(header) - length, "}");
	put_safetensors("tensors" TOKEN, header, data, size);
}

static void check_elements(const struct gmm_checkpoint *checkpoint)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	uint8_t data[ROWS * COLUMNS];
	size_t index;

	if (gmm_checkpoint_find(checkpoint, "w", &index))
		return;
	CHECK(!gmm_checkpoint_entry(checkpoint, index, &entry) && entry.bytes <= sizeof(data));
	memset(data, 0xff, sizeof(data));
	CHECK(!gmm_checkpoint_read(checkpoint, index, 0, data, entry.bytes, 0));
	for (uint64_t i = 0; i < entry.bytes; i++)
		CHECK(data[i] == i / entry.shape[1] * COLUMNS + i % entry.shape[1]);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	gmm = open_context("host");
	put_chunks();
	put_file("corpus/seed", seed, strlen(seed));
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const uint8_t *end = data + size,
		      *mark = memmem(data, size, BUNDLE_MARK, strlen(BUNDLE_MARK));
	const uint8_t *values = mark ? mark + strlen(BUNDLE_MARK) : end;
	struct gmm_checkpoint *checkpoint;

	put_state("manifest.safetensors", data, (mark ?: end) - data);
	put_state("values" TOKEN, values, end - values);
	if (refused(gmm_checkpoint_open("manifest.safetensors", &checkpoint)))
		return 0;
	free(list_checkpoint(checkpoint).at);
	check_elements(checkpoint);
	use_checkpoint(gmm, checkpoint);
	gmm_checkpoint_close(checkpoint);
	return 0;
}
