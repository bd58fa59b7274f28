// SPDX-License-Identifier: GPL-2.0
/* What the harnesses of the checkpoint formats and of the index do with a checkpoint that opens. */
#include <inttypes.h>

#include "fuzz.h"

struct bytes list_checkpoint(const struct gmm_checkpoint *checkpoint)
{
	struct gmm_entry e = { .size = sizeof(e) };
	struct bytes text;
	FILE *to = open_memstream(&text.at, &text.size);
	const char *key, *value;
	size_t found, length;

	for (size_t i = 0; !gmm_checkpoint_entry(checkpoint, i, &e); i++) {
		CHECK(!gmm_checkpoint_find(checkpoint, e.name, &found) && found == i);
		fprintf(to, "%s %s %" PRIu64 " %x %s+%" PRIu64, e.name, gmm_dtype_name(e.dtype),
			e.bytes, e.flags, e.view_of ?: "", e.offset);
		for (uint32_t d = 0; d < e.ndim; d++) {
			CHECK(e.shape[d] >= 0);
			fprintf(to, " %" PRId64 "/%" PRId64, e.shape[d],
				e.strides ? e.strides[d] : 0);
		}
		fputc('\n', to);
	}
	for (size_t i = 0; !gmm_checkpoint_metadata(checkpoint, i, &key, &value, &length); i++) {
		fprintf(to, "%s=", key);
		fwrite(value, 1, length + 1, to);
	}
	CHECK(!fclose(to));
	return text;
}

/* @t may be strided, and must have the entry's bytes from @offset on. */
static void compare(struct gmm *gmm, const struct gmm_checkpoint *checkpoint, size_t index,
		    uint64_t offset, const struct gmm_tensor *t)
{
	uint64_t count = gmm_tensor_count(t), width = gmm_dtype_bits(t->dtype) / 8;
	struct gmm_storage_info info = { .size = sizeof(info) };
	char *read;
	void *addr;

	if (!count || !width || count > 4096)
		return;
	read = malloc(count * width);
	CHECK(!gmm_checkpoint_read(checkpoint, index, offset, read, count * width,
				   GMM_LOAD_NO_VERIFY));
	CHECK(!gmm_address(gmm, t->id, &addr) && !gmm_storage_query(gmm, t->id, &info));
	for (uint64_t i = 0; i < count; i++) {
		uint64_t at = t->offset, rest = i;

		for (uint32_t d = t->ndim; d--; rest /= t->shape[d])
			at += rest % t->shape[d] * t->strides[d] * width;
		CHECK(at + width <= info.bytes &&
		      !memcmp((char *)addr + at, read + i * width, width));
	}
	free(read);
}

static void load_slice(struct gmm *gmm, const struct gmm_checkpoint *checkpoint, size_t index,
		       const struct gmm_entry *e)
{
	struct gmm_part part = { e->name, true, e->ndim ? e->bytes % 3 % e->ndim : 0 };
	struct gmm_list *list;

	if (!e->ndim || e->bytes > DATA_MAX)
		return;
	part.start = e->shape[part.dim] / 2;
	part.stop = e->shape[part.dim];
	if (refused(gmm_checkpoint_load(gmm, checkpoint,
					GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_NO_VERIFY,
						 .parts = &part, .nr_parts = 1),
					&list)))
		return;
	if (!part.dim && e->bytes)
		compare(gmm, checkpoint, index, e->bytes / part.stop * part.start, list->tensors);
	gmm_list_release(list);
}

/* Copies and CRCs are verified, but a load does not read them. */
static bool verifies_more(const struct gmm_checkpoint *checkpoint)
{
	struct gmm_entry e = { .size = sizeof(e) };

	for (size_t i = 0; !gmm_checkpoint_entry(checkpoint, i, &e); i++)
		if (e.flags & (GMM_ENTRY_COPY | GMM_ENTRY_CRC32))
			return true;
	return false;
}

void use_checkpoint(struct gmm *gmm, const struct gmm_checkpoint *checkpoint)
{
	bool sound = !refused(gmm_checkpoint_verify(gmm, checkpoint, NULL));
	struct gmm_entry e = { .size = sizeof(e) };
	struct gmm_list *list;

	if (!refused(gmm_checkpoint_load(
		    gmm, checkpoint,
		    GMM_OPTS(gmm_load_opts, .dtype = GMM_BF16, .flags = GMM_LOAD_SATURATE),
		    &list))) {
		CHECK(sound || verifies_more(checkpoint));
		gmm_list_release(list);
	}
	if (refused(gmm_checkpoint_load(
		    gmm, checkpoint, GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_NO_VERIFY), &list)))
		return;
	for (size_t i = 0; !gmm_checkpoint_entry(checkpoint, i, &e); i++) {
		const struct gmm_tensor *tensor = gmm_list_find(list, e.name);

		CHECK(tensor && tensor->dtype == e.dtype);
		compare(gmm, checkpoint, i, 0, tensor);
		load_slice(gmm, checkpoint, i, &e);
	}
	gmm_list_release(list);
}
