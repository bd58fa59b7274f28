// SPDX-License-Identifier: MIT
/* A CRC covers a whole storage, so threads each sum a piece and the sums are combined. */
#include <zlib.h>

#include "io/threads.h"
#include "load/verify_crcs.h"

struct crc_piece {
	uint64_t offset;
	uint32_t size, crc;
};

struct crc_check {
	const struct gmm_load_opts *opts;
	struct source *source;
	VEC(struct crc_piece) pieces;

	pthread_mutex_t lock; /* guards the progress */
	uint64_t done, total;
	bool cancelled;
};

uint64_t load_crc_bytes(const struct gmm_checkpoint *checkpoint)
{
	uint64_t bytes = 0;

	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		for (size_t k = 0; k < checkpoint->shards[i].crcs.count; k++)
			bytes += checkpoint->shards[i].crcs.at[k].size;
	return bytes;
}

static int report_progress(struct crc_check *c, uint64_t bytes)
{
	bool cancelled;

	pthread_mutex_lock(&c->lock);
	c->done += bytes;
	if (!c->cancelled && c->opts->progress)
		c->cancelled = c->opts->progress(c->opts->progress_arg, c->done, c->total);
	cancelled = c->cancelled;
	pthread_mutex_unlock(&c->lock);
	return cancelled ? fail(-ECANCELED, "cancelled") : 0;
}

static int poll_progress(void *check)
{
	return report_progress(check, 0);
}

/* As a load's read, a remote one is not read ahead of, and can be cancelled while it waits. */
static int read_piece(struct crc_check *c, const struct crc_piece *piece, void *bytes)
{
	const struct source_load load = { poll_progress, c };
	int ret;

	source_set_load(&load);
	ret = source_read(c->source, bytes, piece->size, piece->offset);
	source_set_load(NULL);
	return ret;
}

static int sum_piece(void *arg, size_t index)
{
	struct crc_check *c = arg;
	struct crc_piece *piece = &c->pieces.at[index];
	Bytef *bytes = malloc(piece->size);
	int ret = bytes ? read_piece(c, piece, bytes) : no_memory();

	if (!ret)
		piece->crc = crc32(0, bytes, piece->size);
	free(bytes);
	return ret ?: report_progress(c, piece->size);
}

static int compare_crcs(const struct crc_check *c, const struct shard *shard)
{
	const struct crc_piece *piece = c->pieces.at;

	for (size_t i = 0; i < shard->crcs.count; i++) {
		const struct crc_range *range = &shard->crcs.at[i];
		uLong crc = 0;

		for (uint64_t size = 0; size < range->size; size += piece++->size)
			crc = crc32_combine(crc, piece->crc, piece->size);
		if (crc != range->crc)
			return fail(
				-EBADMSG,
				"the storage of tensor \"%.200s\" does not match its CRC-32: the "
				"file is damaged; download or save it again",
				range->name);
	}
	return 0;
}

static int verify_shard(struct workers *workers, struct crc_check *c, const struct shard *shard)
{
	const size_t step = shard->source->request_size;
	int ret;

	c->source = shard->source;
	c->pieces.count = 0;
	for (size_t i = 0; i < shard->crcs.count; i++) {
		const struct crc_range *range = &shard->crcs.at[i];

		for (uint64_t at = 0; at < range->size; at += step)
			if (vec_push(&c->pieces,
				     (struct crc_piece){ range->offset + at,
							 min_u64(step, range->size - at) }))
				return -ENOMEM;
	}
	if (source_is_remote(c->source, 0))
		ret = io_run_requests(c->source->queue_depth, c->pieces.count, sum_piece, c);
	else
		ret = workers_run(workers, c->pieces.count, sum_piece, c);
	/* A concurrent write is the better explanation of a mismatch. */
	if (!ret)
		ret = c->source->ops->check_unchanged(c->source) ?: compare_crcs(c, shard);
	return ret;
}

int load_verify_crcs(struct workers *workers, const struct gmm_checkpoint *checkpoint,
		     const struct gmm_load_opts *opts, uint64_t before)
{
	struct crc_check c = { opts, .lock = PTHREAD_MUTEX_INITIALIZER, .done = before,
			       .total = before + load_crc_bytes(checkpoint) };
	int ret = 0;

	for (size_t i = 0; i < checkpoint->nr_shards && !ret; i++) {
		const struct shard *shard = &checkpoint->shards[i];

		ret = shard->crcs.count ? verify_shard(workers, &c, shard) : 0;
		if (ret)
			error_prefix("%s", shard->source->name);
	}
	free(c.pieces.at);
	return ret;
}
