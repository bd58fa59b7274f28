// SPDX-License-Identifier: MIT
/*
 * Each piece goes straight to its place in its shard, but for the start of a
 * chunk, which waits for the rest. Where the mount takes writes only in order,
 * the shards are put together in a local *spool* and copied at the commit.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/safetensors/format.h"
#include "io/io.h"
#include "save/save.h"

struct shard_state {
	uint64_t missing; /* bytes of data */
	uint64_t start; /* in the spool */
};

struct gmm_writer {
	struct dependant dependant;
	struct save save;
	char *path;
	struct kept_error error;
	int spool; /* or -1 */
	struct shard_state *shards;
	uint64_t *given; /* bytes, for each entry */
	const struct item *current; /* one that has some of its bytes */
	_Alignas(uint64_t) char chunk[CHUNK_SIZE];
};

static void destroy(struct dependant *dependant)
{
	struct gmm_writer *w = container_of(dependant, struct gmm_writer, dependant);

	context_remove(w->save.gmm, dependant);
	save_release(&w->save);
	if (w->spool >= 0)
		close(w->spool);
	free(w->shards);
	free(w->given);
	free(w->path);
	free(w);
}

static int open_spool(struct gmm_writer *w)
{
	const char *folder = secure_getenv("TMPDIR");
	char *path;
	int ret = 0;

	if (!folder || !*folder)
		folder = "/var/tmp";
	if (asprintf(&path, "%s/gmm-spool.XXXXXX", folder) < 0)
		return no_memory();
	w->spool = mkostemp(path, O_CLOEXEC);
	if (w->spool < 0) {
		ret = fail_errno("create a file");
		error_prefix(
			"this mount takes writes only in order, so they go through %s ($TMPDIR)",
			folder);
	} else {
		unlink(path);
	}
	free(path);
	return ret;
}

static int begin(struct gmm_writer *w, const char *path, const struct gmm_writer_entry *entries,
		 size_t count)
{
	struct plan *plan = &w->save.plan;
	uint64_t start = 0;
	int ret = plan_init(plan, count);

	for (size_t i = 0; !ret && i < count; i++) {
		plan->items[i].entry = entries[i];
		if (!entries[i].name)
			ret = fail(-EINVAL, "entry %zu has no name", i);
	}
	if (!ret)
		ret = plan_make(plan, &w->save.opts);
	if (ret)
		return ret;

	w->path = strdup(path);
	w->given = new_array(count, sizeof(*w->given));
	w->shards = new_array(plan->nr_shards, sizeof(*w->shards));
	if (!w->path || !w->given || !w->shards)
		return no_memory();
	ret = await_saves(w->save.gmm, path) ?: save_begin(&w->save, path, save_target(&w->save));
	if (ret)
		return ret;
	for (size_t i = 0; i < plan->nr_shards; i++) {
		w->shards[i] = (struct shard_state){ plan->shards[i].data_size, start };
		start += plan->shards[i].data_size;
	}
	return w->save.files.folder.sequential ? open_spool(w) : 0;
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
	w->dependant.destroy = destroy;
	context_add(gmm, &w->dependant);

	ret = begin(w, path, entries, count);
	if (ret) {
		destroy(&w->dependant);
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

/* All of its checksums are known. */
static int finish_shard(struct gmm_writer *w, size_t index)
{
	struct shard_plan *shard = &w->save.plan.shards[index];
	int fd = replace_open(&w->save.files, index);
	int ret = fd < 0 ? fd : save_write_header(&w->save, shard, fd);

	if (!ret && w->spool >= 0)
		ret = copy_from_spool(w, index, fd);
	return ret ? ret : replace_written(&w->save.files, index);
}

/* The last shard's header lists the others, so it has to wait for them. */
static bool waits_for_commit(const struct gmm_writer *w, size_t index)
{
	const struct plan *plan = &w->save.plan;

	return w->spool >= 0 || !plan->shards[index].data_size || index == plan->nr_shards - 1;
}

static int store_once(struct gmm_writer *w, const struct item *item, uint64_t at, struct run run)
{
	struct shard_state *state = &w->shards[item->shard];
	const bool spooled = w->spool >= 0;
	uint64_t start = spooled ? state->start : w->save.plan.shards[item->shard].header_size;
	int ret, fd = spooled ? w->spool : replace_open(&w->save.files, item->shard);
	const struct sink sink = save_sink(&w->save, fd);

	if (fd < 0)
		return fd;
	if (item->run->sums)
		run.sums = item->run->sums + at / CHUNK_SIZE * SUM_DIGITS;
	ret = emit(w->save.gmm, &sink, start + item->offset + at, &run, 1);
	if (ret)
		return spooled && ret == -ENOSPC ? fail_in(ret, "its copy in $TMPDIR") : ret;
	state->missing -= run.size;
	return state->missing || waits_for_commit(w, item->shard) ? 0 :
								    finish_shard(w, item->shard);
}

/* Writes @run, which starts a chunk, @at bytes into @item and into each copy of it. */
static int store(struct gmm_writer *w, const struct item *item, uint64_t at, struct run run)
{
	int ret = 0;

	for (; item && !ret; item = item->next_copy)
		ret = store_once(w, item, at, run);
	return ret;
}

/* Takes what it can of @run in one step, and says how much that is. */
static int take_some(struct gmm_writer *w, const struct item *item, uint64_t given, struct run *run)
{
	const struct input chunk = { w->chunk, CHUNK_SIZE };
	uint64_t waiting = given % CHUNK_SIZE;
	int ret;

	if (!waiting && given + run->size < item->bytes && run->size >= CHUNK_SIZE)
		run->size = align_down(run->size, CHUNK_SIZE);
	if (!waiting && (given + run->size == item->bytes || run->size >= CHUNK_SIZE))
		return store(w, item, given, *run);

	run->size = min_u64(run->size, CHUNK_SIZE - waiting);
	ret = emit(w->save.gmm, &(struct sink){ -1, w->chunk }, waiting, run, 1);
	if (ret || (waiting + run->size < CHUNK_SIZE && given + run->size < item->bytes))
		return ret;
	return store(w, item, given - waiting, (struct run){ &chunk, 0, waiting + run->size });
}

static int take(struct gmm_writer *w, size_t index, const struct input *input, uint64_t size)
{
	const struct item *item = &w->save.plan.items[index];
	uint64_t *given = &w->given[index];
	int ret = 0;

	if (item->base || item->original)
		return fail(-EINVAL, "it is a view, and takes no data");
	if (size > item->bytes - *given)
		return fail(-EINVAL,
			    "it has room for %" PRIu64 " more bytes, and was given %" PRIu64,
			    item->bytes - *given, size);
	if (!size)
		return 0;
	if (w->current && w->current != item)
		return fail(-EINVAL, "tensor \"%s\" must get the rest of its data first",
			    w->current->entry.name);

	for (struct run run = { input }; !ret && run.from < size; run.from += run.size) {
		run.size = size - run.from;
		ret = take_some(w, item, *given, &run);
		*given += run.size;
	}
	w->current = *given < item->bytes ? item : NULL;
	return ret;
}

static int writer_check(struct gmm_writer *w)
{
	int ret = w ? context_check(w->save.gmm) : fail(-EINVAL, "the writer is NULL");

	return ret ? ret : error_recall(&w->error);
}

/* Every failure is kept, so that a caller who misses one cannot commit. */
static int conclude(struct gmm_writer *w, size_t index, int err)
{
	if (!err)
		return 0;
	if (index < w->save.plan.count)
		error_prefix("tensor \"%s\"", w->save.plan.items[index].entry.name);
	error_keep(&w->error, save_report(&w->save, w->path, err));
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
		ret = take(w, index, &(struct input){ bytes, size }, size);
	return conclude(w, index, ret);
}

static int put(struct gmm_writer *w, size_t index, const struct gmm_tensor *tensor, struct job *job)
{
	const uint32_t dtype = w->save.plan.items[index].entry.dtype;
	struct input input;
	uint64_t size;
	int ret = input_hold(job, tensor, &input, &size);

	if (!ret)
		ret = inputs_ready(job);
	if (ret)
		return ret;
	if (tensor->dtype != dtype)
		return fail(-EINVAL, "it is %s, and was given %s", gmm_dtype_name(dtype),
			    gmm_dtype_name(tensor->dtype));
	if (w->given[index] * 8 % gmm_dtype_bits(dtype))
		return fail(-EINVAL, "its bytes so far end inside an element");
	ret = take(w, index, &input, size);
	return ret ? ret : inputs_intact(job);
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
		ret = put(w, index, tensor, job);
	job_put(job);
	return conclude(w, index, ret);
}

static int commit(struct gmm_writer *w)
{
	const struct plan *plan = &w->save.plan;
	int ret = 0;

	for (size_t i = 0; i < plan->count; i++)
		if (!plan->items[i].base && !plan->items[i].original &&
		    w->given[i] < plan->items[i].bytes)
			return fail(-EINVAL,
				    "tensor \"%s\" has got %" PRIu64 " of its %" PRIu64 " bytes",
				    plan->items[i].entry.name, w->given[i], plan->items[i].bytes);
	ret = await_saves(w->save.gmm, w->path);
	for (size_t i = 0; !ret && i < plan->nr_shards; i++)
		if (waits_for_commit(w, i))
			ret = finish_shard(w, i);
	return ret ? ret : replace_commit(&w->save.files);
}

int gmm_writer_commit(struct gmm_writer *w)
{
	int ret = writer_check(w);

	if (!ret)
		ret = save_report(&w->save, w->path, commit(w));
	gmm_writer_abort(w);
	return ret;
}

/* In a forked child the files are the parent's. */
void gmm_writer_abort(struct gmm_writer *w)
{
	if (w && !context_inherited(w->save.gmm))
		destroy(&w->dependant);
}
