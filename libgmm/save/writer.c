// SPDX-License-Identifier: MIT
/*
 * The streaming writer. Data goes straight to its place in its shard, except that an incomplete
 * chunk is buffered. If the mount takes writes only in order, the shards are assembled in a local
 * spool file and copied at the commit.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/safetensors/format.h"
#include "io/io.h"
#include "save/save.h"

struct writer_shard {
	uint64_t missing; /* bytes of data not yet written */
	uint64_t start; /* in the spool */
};

struct gmm_writer {
	struct context_child child;
	struct save save;
	char *path;
	struct saved_error error;
	int spool; /* or -1 */
	struct writer_shard *shards;
	uint64_t *received; /* bytes received so far, for each entry */
	const struct save_entry *current; /* the entry that is partly written, or NULL */
	_Alignas(uint64_t) char chunk[CHUNK_SIZE];
};

static void destroy(struct context_child *child)
{
	struct gmm_writer *w = container_of(child, struct gmm_writer, child);

	context_remove(w->save.gmm, child);
	save_release(&w->save);
	if (w->spool >= 0)
		close(w->spool);
	free(w->shards);
	free(w->received);
	free(w->path);
	free(w);
}

static int open_spool(struct gmm_writer *w)
{
	w->spool = io_open_spool("this mount takes writes only in order, so they go");
	return w->spool < 0 ? w->spool : 0;
}

static int begin(struct gmm_writer *w, const char *path, const struct gmm_writer_entry *entries,
		 size_t count)
{
	struct save_plan *plan = &w->save.plan;
	uint64_t start = 0;
	int ret = plan_init(plan, count);

	for (size_t i = 0; !ret && i < count; i++) {
		plan->entries[i].entry = entries[i];
		if (!entries[i].name)
			ret = fail(-EINVAL, "entry %zu has no name", i);
	}
	if (!ret)
		ret = plan_make(plan, &w->save.opts);
	if (ret)
		return ret;

	w->path = strdup(path);
	w->received = new_array(count, sizeof(*w->received));
	w->shards = new_array(plan->nr_shards, sizeof(*w->shards));
	if (!w->path || !w->received || !w->shards)
		return no_memory();
	ret = save_wait_for_async(w->save.gmm, path) ?:
		      save_begin(&w->save, path, save_path_kind(&w->save));
	if (ret)
		return ret;
	for (size_t i = 0; i < plan->nr_shards; i++) {
		w->shards[i] = (struct writer_shard){ plan->shards[i].data_size, start };
		start += plan->shards[i].data_size;
	}
	return w->save.commit.dir.sequential ? open_spool(w) : 0;
}

int gmm_writer_create(struct gmm *gmm, const char *path, const struct gmm_writer_entry *entries,
		      size_t count, const struct gmm_save_opts *opts, struct gmm_writer **out)
{
	struct gmm_writer *w;
	struct save save;
	int ret = save_init(&save, gmm, opts);

	if (ret)
		return ret;
	if (!path || !out || (count && !entries))
		return fail_null();
	w = calloc(1, sizeof(*w));
	if (!w)
		return no_memory();
	w->save = save;
	w->spool = -1;
	context_add(gmm, &w->child, destroy);

	ret = begin(w, path, entries, count);
	if (ret) {
		destroy(&w->child);
		return save_report(&save, path, ret);
	}
	*out = w;
	return 0;
}

static int copy_from_spool(struct gmm_writer *w, size_t index, int fd)
{
	const struct shard_plan *shard = &w->save.plan.shards[index];
	int ret = 0;

	for (uint64_t at = 0; !ret && at < shard->data_size; at += CHUNK_SIZE) {
		size_t size = min_u64(CHUNK_SIZE, shard->data_size - at);

		ret = io_read(w->spool, w->chunk, size, w->shards[index].start + at);
		if (!ret)
			ret = io_write(fd, w->chunk, size, shard->header_size + at);
	}
	return ret;
}

/* Writes the header of a shard whose checksums are all known. */
static int finish_shard(struct gmm_writer *w, size_t index)
{
	struct shard_plan *shard = &w->save.plan.shards[index];
	int fd = commit_open_shard(&w->save.commit, index);
	int ret = fd < 0 ? fd : save_write_header(&w->save, shard, fd);

	if (!ret && w->spool >= 0)
		ret = copy_from_spool(w, index, fd);
	return ret ? ret : commit_shard_written(&w->save.commit, index);
}

/* The last shard's header lists the others, so it has to wait for them. */
static bool waits_for_commit(const struct gmm_writer *w, size_t index)
{
	const struct save_plan *plan = &w->save.plan;

	return w->spool >= 0 || !plan->shards[index].data_size || index == plan->nr_shards - 1;
}

static int store_once(struct gmm_writer *w, const struct save_entry *item, uint64_t at,
		      struct write_extent range)
{
	struct writer_shard *state = &w->shards[item->shard];
	const bool spooled = w->spool >= 0;
	uint64_t start = spooled ? state->start : w->save.plan.shards[item->shard].header_size;
	int ret, fd = spooled ? w->spool : commit_open_shard(&w->save.commit, item->shard);
	const struct save_sink sink = save_sink(&w->save, fd);

	if (fd < 0)
		return fd;
	if (item->range->sums)
		range.sums = item->range->sums + at / CHUNK_SIZE * SUM_DIGITS;
	ret = save_write_extents(w->save.gmm, &sink, start + item->offset + at, &range, 1);
	if (ret)
		return spooled && ret == -ENOSPC ? fail_in(ret, "its copy in $TMPDIR") : ret;
	state->missing -= range.size;
	return state->missing || waits_for_commit(w, item->shard) ? 0 :
								    finish_shard(w, item->shard);
}

/* Writes @range, which starts a chunk, at offset @at of @item and of each copy of it. */
static int store(struct gmm_writer *w, const struct save_entry *item, uint64_t at,
		 struct write_extent range)
{
	int ret = 0;

	for (; item && !ret; item = item->next_copy)
		ret = store_once(w, item, at, range);
	return ret;
}

/* Consumes as much of @range as one step can, and sets its size to that. */
static int write_some(struct gmm_writer *w, const struct save_entry *item, uint64_t received,
		      struct write_extent *range)
{
	const struct tensor_input chunk = { w->chunk, CHUNK_SIZE };
	uint64_t buffered = received % CHUNK_SIZE;
	int ret;

	if (!buffered && received + range->size < item->bytes && range->size >= CHUNK_SIZE)
		range->size = align_down(range->size, CHUNK_SIZE);
	if (!buffered && (received + range->size == item->bytes || range->size >= CHUNK_SIZE))
		return store(w, item, received, *range);

	range->size = min_u64(range->size, CHUNK_SIZE - buffered);
	ret = save_write_extents(w->save.gmm, &(struct save_sink){ -1, w->chunk }, buffered, range,
				 1);
	if (ret || (buffered + range->size < CHUNK_SIZE && received + range->size < item->bytes))
		return ret;
	return store(w, item, received - buffered,
		     (struct write_extent){ &chunk, 0, buffered + range->size });
}

static int write_input(struct gmm_writer *w, size_t index, const struct tensor_input *input,
		       uint64_t size)
{
	const struct save_entry *item = &w->save.plan.entries[index];
	uint64_t *received = &w->received[index];
	int ret = 0;

	if (item->base || item->original)
		return fail(-EINVAL, "it is a view, and takes no data");
	if (size > item->bytes - *received)
		return fail(-EINVAL,
			    "it has room for %" PRIu64 " more bytes, and was given %" PRIu64,
			    item->bytes - *received, size);
	if (!size)
		return 0;
	if (w->current && w->current != item)
		return fail(-EINVAL, "tensor \"%s\" must get the rest of its data first",
			    w->current->entry.name);

	for (struct write_extent range = { input }; !ret && range.from < size;
	     range.from += range.size) {
		range.size = size - range.from;
		ret = write_some(w, item, *received, &range);
		*received += range.size;
	}
	w->current = *received < item->bytes ? item : NULL;
	return ret;
}

static int writer_check(struct gmm_writer *w)
{
	int ret = w ? context_check(w->save.gmm) : fail(-EINVAL, "the writer is NULL");

	return ret ? ret : error_restore(&w->error);
}

/* Keeps every failure, so that a caller who misses one cannot commit. */
static int finish_call(struct gmm_writer *w, size_t index, int err)
{
	if (!err)
		return 0;
	if (index < w->save.plan.count)
		error_prefix("tensor \"%s\"", w->save.plan.entries[index].entry.name);
	error_save(&w->error, save_report(&w->save, w->path, err));
	return err;
}

static int check_index(const struct gmm_writer *w, size_t index)
{
	if (index >= w->save.plan.count)
		return fail(-EINVAL, "there is no entry %zu among the %zu", index,
			    w->save.plan.count);
	return 0;
}

int gmm_writer_write(struct gmm_writer *w, size_t index, const void *bytes, size_t size)
{
	int ret = writer_check(w);

	if (ret)
		return ret;
	ret = size && !bytes ? fail_null() : check_index(w, index);
	if (!ret)
		ret = write_input(w, index, &(struct tensor_input){ bytes, size }, size);
	return finish_call(w, index, ret);
}

static int write_tensor(struct gmm_writer *w, size_t index, const struct gmm_tensor *tensor,
			struct job *job)
{
	const uint32_t dtype = w->save.plan.entries[index].entry.dtype;
	struct tensor_input input;
	uint64_t size;
	int ret = gather_hold(job, tensor, &input, &size);

	if (!ret)
		ret = gather_check_streams(job);
	if (ret)
		return ret;
	if (tensor->dtype != dtype)
		return fail(-EINVAL, "it is %s, and was given %s", gmm_dtype_name(dtype),
			    gmm_dtype_name(tensor->dtype));
	if (w->received[index] * 8 % gmm_dtype_bits(dtype))
		return fail(-EINVAL, "its bytes so far end inside an element");
	ret = write_input(w, index, &input, size);
	return ret ? ret : gather_check_intact(job);
}

int gmm_writer_write_tensor(struct gmm_writer *w, size_t index, const struct gmm_tensor *tensor)
{
	struct job *job = NULL;
	int ret = writer_check(w);

	if (ret)
		return ret;
	ret = check_index(w, index);
	if (!ret)
		ret = job_create(w->save.gmm, NULL, &job);
	if (!ret)
		ret = write_tensor(w, index, tensor, job);
	job_put(job);
	return finish_call(w, index, ret);
}

static int finish_files(struct gmm_writer *w)
{
	const struct save_plan *plan = &w->save.plan;
	int ret = 0;

	for (size_t i = 0; i < plan->count; i++)
		if (!plan->entries[i].base && !plan->entries[i].original &&
		    w->received[i] < plan->entries[i].bytes)
			return fail(-EINVAL,
				    "tensor \"%s\" has received %" PRIu64 " of its %" PRIu64
				    " bytes",
				    plan->entries[i].entry.name, w->received[i],
				    plan->entries[i].bytes);
	ret = save_wait_for_async(w->save.gmm, w->path);
	for (size_t i = 0; !ret && i < plan->nr_shards; i++)
		if (waits_for_commit(w, i))
			ret = finish_shard(w, i);
	return ret ? ret : commit_finish(&w->save.commit);
}

int gmm_writer_commit(struct gmm_writer *w)
{
	int ret = writer_check(w);

	if (!ret)
		ret = save_report(&w->save, w->path, finish_files(w));
	gmm_writer_abort(w);
	return ret;
}

/* In a forked child the files are the parent's. */
void gmm_writer_abort(struct gmm_writer *w)
{
	if (w && !context_inherited(w->save.gmm))
		destroy(&w->child);
}
