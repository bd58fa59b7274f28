// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "save/header.h"
#include "io/io.h"
#include "io/url.h"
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
	commit_end(&save->commit);
	job_put(save->job);
	save->job = NULL;
	plan_release(&save->plan);
}

int save_gather(struct save *save, const struct gmm_list *list)
{
	struct save_plan *plan = &save->plan;
	int ret = plan_init(plan, list->count);

	if (!ret)
		ret = job_create(save->gmm, NULL, &save->job);
	for (size_t i = 0; !ret && i < list->count; i++) {
		const struct gmm_tensor *t = &list->tensors[i];
		struct save_entry *item = &plan->entries[i];

		item->entry =
			(struct gmm_writer_entry){ list->names[i], t->dtype, t->ndim, t->shape };
		ret = gather_hold(save->job, t, &item->input, &item->bytes);
		if (ret)
			tensor_list_prefix_error(list, i);
	}
	if (!ret)
		ret = gather_check_streams(save->job);
	if (!ret)
		ret = plan_find_ties(plan, list->tensors, save->opts.flags);
	return ret ? ret : plan_make(plan, &save->opts);
}

static void start_progress(struct save *save)
{
	save->progress = (struct save_progress){ save->opts.progress, save->opts.progress_arg, 0,
						 save->plan.data_size };
}

int save_begin(struct save *save, const char *path, enum save_path_kind kind)
{
	int ret = commit_begin(&save->commit, path, kind, !(save->opts.flags & GMM_SAVE_NO_SYNC),
			       &save->plan);

	start_progress(save);
	save->commit.progress = &save->progress;
	if (save->commit.dir.in_place)
		save->caveats |= GMM_SAVED_NOT_ATOMIC;
	return ret;
}

struct save_sink save_sink(struct save *save, int fd)
{
	const struct dir *dir = &save->commit.dir;

	return (struct save_sink){ fd, .write_back = dir->durable && !dir->sequential,
				   .background = save->background, .progress = &save->progress };
}

static int write_shard_data(struct save *save, const struct save_sink *sink,
			    const struct shard_plan *shard)
{
	return save_write_extents(save->gmm, sink, shard->header_size, shard->ranges,
				  shard->nr_ranges);
}

int save_write_header(struct save *save, struct shard_plan *shard, int fd)
{
	save_finish_header(&save->plan, shard);
	return io_write(fd, shard->header, shard->header_size, 0);
}

/* The header has the checksums, so it is written last. */
static int write_data_first(struct save *save, struct shard_plan *shard, int fd)
{
	struct save_sink sink = save_sink(save, fd);
	int ret = write_shard_data(save, &sink, shard);

	return ret ? ret : save_write_header(save, shard, fd);
}

/* For mounts that take writes only in order. It needs an extra pass for the checksums. */
static int write_header_first(struct save *save, struct shard_plan *shard, int fd)
{
	struct save_sink nowhere = { -1, .background = save->background },
			 sink = save_sink(save, fd);
	int ret = plan_hashes(&save->plan) ? write_shard_data(save, &nowhere, shard) : 0;

	if (!ret)
		ret = save_write_header(save, shard, fd);
	sink.sequential = sink.recheck = true;
	return ret ? ret : write_shard_data(save, &sink, shard);
}

static int write_shard(struct save *save, size_t index)
{
	struct shard_plan *shard = &save->plan.shards[index];
	int ret, fd = commit_open_shard(&save->commit, index);

	if (fd < 0)
		return fd;
	ret = save->commit.dir.sequential ? write_header_first(save, shard, fd) :
					    write_data_first(save, shard, fd);
	return ret ? ret : commit_shard_written(&save->commit, index);
}

int save_write(struct save *save, const char *path, enum save_path_kind kind)
{
	int ret = save_begin(save, path, kind);

	for (size_t i = 0; !ret && i < save->plan.nr_shards; i++)
		ret = write_shard(save, i);
	if (!ret && save->job)
		ret = gather_check_intact(save->job);
	return ret ? ret : commit_finish(&save->commit);
}

int save_report(const struct save *save, const char *path, int err)
{
	if (err)
		return fail_in(err, "cannot save %s", url_shown(path));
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
		ret = path ? tensor_list_check(tensors, true) : fail_null();
	if (ret)
		return ret;
	ret = save_wait_for_async(gmm, path) ?: save_gather(&save, tensors);
	if (!ret)
		ret = save_write(&save, path, save_path_kind(&save));
	save_release(&save);
	return save_report(&save, path, ret);
}

static int write_memory(struct save *save, char *buf, size_t *size)
{
	struct shard_plan *shard = save->plan.shards;
	const struct save_sink sink = { -1, buf, MEMORY_PAGEABLE, .progress = &save->progress };
	size_t room = *size;
	int ret;

	*size = shard->header_size + shard->data_size;
	if (!buf)
		return 0;
	if (*size > room)
		return fail(-ENOSPC, "the buffer has %zu bytes, and the file needs %zu", room,
			    *size);
	start_progress(save);
	ret = write_shard_data(save, &sink, shard);
	if (!ret)
		ret = gather_check_intact(save->job);
	/* Without a header, what a failure leaves cannot be mistaken for a file. */
	if (ret) {
		memset(buf, 0, shard->header_size);
		return ret;
	}
	save_finish_header(&save->plan, shard);
	memcpy(buf, shard->header, shard->header_size);
	return 0;
}

int gmm_save_memory(struct gmm *gmm, const struct gmm_list *tensors,
		    const struct gmm_save_opts *opts, void *buf, size_t *size)
{
	struct save save;
	int ret = save_init(&save, gmm, opts);

	if (!ret)
		ret = size ? tensor_list_check(tensors, true) : fail_null();
	if (ret)
		return ret;
	if (save.opts.shard_size)
		return fail(-EINVAL, "a file in memory has no shards; leave the shard size 0");
	ret = save_gather(&save, tensors);
	if (!ret)
		ret = plan_format_headers(&save.plan);
	if (!ret)
		ret = write_memory(&save, buf, size);
	save_release(&save);
	return save_report(&save, "to memory", ret);
}
