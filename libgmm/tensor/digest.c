// SPDX-License-Identifier: MIT
/* Hashes a tensor's bytes, so that GMM_DEBUG=verify can detect undeclared writes. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "stream/stream.h"
#include "alloc/alloc.h"
#include "tensor/tensor.h"

#define CHUNK_SIZE (4 * MIB)

static int hash_chunks(struct gmm_stream *reader, const struct gmm_tensor *tensor, uint64_t extent,
		       gmm_id buffer, uint64_t *digest)
{
	void *bytes;
	int ret = gmm_address(reader->gmm, buffer, &bytes);

	*digest = 0;
	for (uint64_t at = 0; at < extent && !ret; at += CHUNK_SIZE) {
		int64_t size = min_u64(CHUNK_SIZE, extent - at);
		struct gmm_tensor to = { buffer, 0, GMM_U8, 1, { size }, { 1 } }, from = to;

		from.id = tensor->id;
		from.offset = tensor->offset + at;
		ret = gmm_copy(reader, &to, &from);
		if (!ret)
			ret = gmm_stream_sync(reader);
		if (!ret)
			*digest = XXH3_64bits_withSeed(bytes, size, *digest);
	}
	return ret;
}

/* Reads on a stream of its own, since a sync of @stream would consume that stream's errors. */
int tensor_digest(struct gmm_stream *stream, const struct gmm_tensor *tensor, uint64_t *digest)
{
	struct gmm_stream *reader = NULL;
	struct gmm_event now;
	gmm_id buffer = 0;
	uint64_t extent;
	int ret = tensor_extent(tensor, &extent);

	if (!ret)
		ret = gmm_event_record(stream, &now);
	if (!ret)
		ret = gmm_stream_create(stream->gmm, NULL, &reader);
	if (!ret)
		ret = gmm_stream_wait(reader, &now);
	if (!ret)
		ret = alloc_storage(stream->gmm, min_u64(extent, CHUNK_SIZE),
				    GMM_OPTS(gmm_alloc_opts, .flags = ALLOC_STAGING), &buffer);
	if (!ret)
		ret = hash_chunks(reader, tensor, extent, buffer, digest);
	if (buffer)
		gmm_free(stream->gmm, buffer);
	gmm_stream_destroy(reader);
	return ret;
}
