// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "save/header.h"
#include "io/io.h"
#include "save/save.h"
#include "tensor/tensor.h"

int save_init(struct save *save, struct gmm *gmm, const struct gmm_save_opts *opts)
{
	int ret = context_check(gmm);

	*save = (struct save){ gmm };
	if (!ret)
		ret = opts_read(&save->opts, opts);
	if (!ret)
		ret = check_flags(save->opts.flags, GMM_SAVE_NO_CHECKSUMS | GMM_SAVE_NO_SYNC |
							    GMM_SAVE_KEEP_VIEWS |
							    GMM_SAVE_TIES_ONCE);
	return ret ? ret : check_flags(save->opts.reserved, 0);
}

void save_release(struct save *save)
{
	replace_end(&save->files);
	job_put(save->job);
	save->job = NULL;
	plan_release(&save->plan);
}

int save_gather(struct save *save, const struct gmm_list *list)
{
	struct plan *plan = &save->plan;
	int ret = plan_init(plan, list->count);

	if (!ret)
		ret = job_create(save->gmm, NULL, &save->job);
	for (size_t i = 0; !ret && i < list->count; i++) {
		const struct gmm_tensor *t = &list->tensors[i];
		struct item *item = &plan->items[i];

		item->entry =
			(struct gmm_writer_entry){ list->names[i], t->dtype, t->ndim, t->shape };
		ret = input_hold(save->job, t, &item->input, &item->bytes);
		if (ret)
			list_blame(list, i);
	}
	if (!ret)
		ret = inputs_ready(save->job);
	if (!ret)
		ret = plan_share(plan, list->tensors, save->opts.flags);
	return ret ? ret : plan_make(plan, &save->opts);
}

static void start_tally(struct save *save)
{
	save->tally = (struct tally){ save->opts.progress, save->opts.progress_arg, 0,
				      save->plan.data_size };
}

int save_begin(struct save *save, const char *path, enum target target)
{
	int ret = replace_begin(&save->files, path, target, !(save->opts.flags & GMM_SAVE_NO_SYNC),
				&save->plan);

	start_tally(save);
	save->files.tally = &save->tally;
	if (save->files.folder.in_place)
		save->caveats |= GMM_SAVED_NOT_ATOMIC;
	return ret;
}

struct sink save_sink(struct save *save, int fd)
{
	const struct folder *folder = &save->files.folder;

	return (struct sink){ fd, .write_back = folder->durable && !folder->sequential,
			      .background = save->background, .tally = &save->tally };
}

static int emit_shard(struct save *save, const struct sink *sink, const struct shard_plan *shard)
{
	return emit(save->gmm, sink, shard->header_size, shard->runs, shard->nr_runs);
}

int save_write_header(struct save *save, struct shard_plan *shard, int fd)
{
	compose_finish(&save->plan, shard);
	return io_write(fd, shard->header, shard->header_size, 0);
}

/* The header has the checksums, so it is written last. */
static int write_data_first(struct save *save, struct shard_plan *shard, int fd)
{
	struct sink sink = save_sink(save, fd);
	int ret = emit_shard(save, &sink, shard);

	return ret ? ret : save_write_header(save, shard, fd);
}

/* That takes a pass over the data for its checksums alone. */
static int write_header_first(struct save *save, struct shard_plan *shard, int fd)
{
	struct sink nowhere = { -1, .background = save->background }, sink = save_sink(save, fd);
	int ret = plan_hashes(&save->plan) ? emit_shard(save, &nowhere, shard) : 0;

	if (!ret)
		ret = save_write_header(save, shard, fd);
	sink.sequential = sink.recheck = true;
	return ret ? ret : emit_shard(save, &sink, shard);
}

static int write_shard(struct save *save, size_t index)
{
	struct shard_plan *shard = &save->plan.shards[index];
	int ret, fd = replace_open(&save->files, index);

	if (fd < 0)
		return fd;
	ret = save->files.folder.sequential ? write_header_first(save, shard, fd) :
					      write_data_first(save, shard, fd);
	return ret ? ret : replace_written(&save->files, index);
}

int save_write(struct save *save, const char *path, enum target target)
{
	int ret = save_begin(save, path, target);

	for (size_t i = 0; !ret && i < save->plan.nr_shards; i++)
		ret = write_shard(save, i);
	if (!ret && save->job)
		ret = inputs_intact(save->job);
	return ret ? ret : replace_commit(&save->files);
}

int save_report(const struct save *save, const char *path, int err)
{
	if (err)
		return fail_in(err, "cannot save %s", path);
	if (save->opts.caveats)
		*save->opts.caveats = save->caveats;
	return 0;
}

int gmm_save(struct gmm *gmm, const char *path, const struct gmm_list *tensors,
	     const struct gmm_save_opts *opts)
{
	struct save save;
	int ret = save_init(&save, gmm, opts);

	if (!ret)
		ret = path ? list_check(tensors, true) : fail_null();
	if (ret)
		return ret;
	ret = await_saves(gmm, path) ?: save_gather(&save, tensors);
	if (!ret)
		ret = save_write(&save, path, save_target(&save));
	save_release(&save);
	return save_report(&save, path, ret);
}

static int write_memory(struct save *save, char *buf, size_t *size)
{
	struct shard_plan *shard = save->plan.shards;
	const struct sink sink = { -1, buf, MEMORY_PAGEABLE, .tally = &save->tally };
	size_t room = *size;
	int ret;

	*size = shard->header_size + shard->data_size;
	if (!buf)
		return 0;
	if (*size > room)
		return fail(-ENOSPC, "the buffer has %zu bytes, and the file needs %zu", room,
			    *size);
	start_tally(save);
	ret = emit_shard(save, &sink, shard);
	if (!ret)
		ret = inputs_intact(save->job);
	/* Without a header, what a failure leaves cannot be taken for a file. */
	if (ret) {
		memset(buf, 0, shard->header_size);
		return ret;
	}
	compose_finish(&save->plan, shard);
	memcpy(buf, shard->header, shard->header_size);
	return 0;
}

int gmm_save_memory(struct gmm *gmm, const struct gmm_list *tensors,
		    const struct gmm_save_opts *opts, void *buf, size_t *size)
{
	struct save save;
	int ret = save_init(&save, gmm, opts);

	if (!ret)
		ret = size ? list_check(tensors, true) : fail_null();
	if (ret)
		return ret;
	if (save.opts.shard_size)
		return fail(-EINVAL, "a file in memory has no shards; leave the shard size 0");
	ret = save_gather(&save, tensors);
	if (!ret)
		ret = plan_compose(&save.plan);
	if (!ret)
		ret = write_memory(&save, buf, size);
	save_release(&save);
	return save_report(&save, "to memory", ret);
}
