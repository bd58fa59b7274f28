// SPDX-License-Identifier: MIT
/* Builds an entry. Of the processes that miss it at once, one builds and the others wait. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/limits.h"
#include "core/workers.h"
#include "shared/shared.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* A builder keeps updating its file's mtime. A stopped one is waited for this long. */
#define STALL_SECONDS 30
#define POLL_MICROSECONDS 5000
#define LOCK_TIMEOUT_MS 10000

/* A signal makes tmpfs undo a whole fallocate(), so a long one might never finish. */
#define RESERVE_STEP (2 * MIB)
#define STEPS_PER_ROUND 128

int shared_progress(void *request, uint64_t done, uint64_t total)
{
	struct shared_request *r = request;

	r->done = done;
	r->total = total;
	if (r->tmp.fd >= 0)
		futimens(r->tmp.fd, NULL);
	if (r->opts.progress && r->opts.progress(r->opts.progress_arg, done, total))
		return fail(-ECANCELED, "cancelled");
	return 0;
}

/* For a wait that the caller's callback can cancel. */
static struct backoff shared_backoff(struct shared_request *r, unsigned int limit_ms)
{
	return (struct backoff){ limit_ms, shared_progress, r, r->done, r->total };
}

static int lock_dir(struct shared_request *r)
{
	struct backoff backoff = shared_backoff(r, LOCK_TIMEOUT_MS);
	int ret = shared_lock(&r->dir, &backoff);

	if (ret == -ETIMEDOUT)
		return fail(-EIO, "the process that has locked the directory has stalled");
	return ret;
}

static int wait_for_builder(struct shared_request *r, int fd)
{
	struct stat st;
	int ret = 0;

	while (!ret && flock(fd, LOCK_SH | LOCK_NB)) {
		if (errno != EWOULDBLOCK || fstat(fd, &st))
			return fail_errno("wait for the entry");
		if (shared_wall_clock() - nanoseconds(st.st_mtim) > STALL_SECONDS * NSEC_PER_SEC)
			return fail(-EIO, "the process that is building the entry has stalled");
		ret = shared_progress(r, 0, max_u64(st.st_size, 1));
		usleep(POLL_MICROSECONDS);
	}
	return ret;
}

/* Leaves @other open if another process is building the entry. */
static int claim_locked(struct shared_request *r, struct shared_file *other)
{
	if (!shared_file_open(other, &r->dir, r->tmp_name) && flock(other->fd, LOCK_SH | LOCK_NB))
		return 0;
	shared_file_close(other);
	unlinkat(r->dir.fd, r->tmp_name, 0);

	r->tmp.fd = openat(r->dir.fd, r->tmp_name,
			   O_RDWR | O_CREAT | O_EXCL | O_NOATIME | O_CLOEXEC, S_IRUSR);
	if (r->tmp.fd < 0 || flock(r->tmp.fd, LOCK_EX | LOCK_NB))
		return fail_errno("create an entry");
	return 0;
}

int shared_claim(struct shared_request *r)
{
	struct shared_file other = SHARED_FILE_INIT;
	int ret = lock_dir(r);

	if (!ret)
		ret = claim_locked(r, &other);
	shared_unlock(&r->dir);
	if (!ret && other.fd >= 0)
		ret = wait_for_builder(r, other.fd);
	shared_file_close(&other);
	return ret ? fail_in(ret, "%s", r->dir.path) : 0;
}

/* No other process touches the name while the file is locked. A forked child may share the lock. */
void shared_abandon(struct shared_request *r)
{
	if (r->tmp.fd >= 0) {
		unlinkat(r->dir.fd, r->tmp_name, 0);
		flock(r->tmp.fd, LOCK_UN);
	}
	shared_file_close(&r->tmp);
}

/* From here on its length counts against the budget. */
static int set_length(struct shared_request *r)
{
	const struct shared_table *table = r->tmp.table;
	uint64_t bytes = align_up(table->data_start + table->data_size, page_size());
	struct rlimit limit;
	int ret;

	if (!getrlimit(RLIMIT_FSIZE, &limit) && bytes > limit.rlim_cur)
		return fail(-ENOSPC, "the entry is larger than \"ulimit -f\" allows");
	ret = lock_dir(r);
	if (!ret)
		ret = shared_make_room(&r->dir, r->entry_name, bytes);
	if (!ret && (ftruncate(r->tmp.fd, bytes) || fstat(r->tmp.fd, &r->tmp.stat)))
		ret = fail_errno("size the entry");
	shared_unlock(&r->dir);
	return ret;
}

struct reservation {
	const struct shared_file *tmp;
	uint64_t start;
};

/* A store to a page that the file system has no room for would be a SIGBUS. */
static int reserve_step(void *arg, size_t step)
{
	const struct reservation *round = arg;
	uint64_t start = round->start + step * RESERVE_STEP;
	size_t size = min_u64(RESERVE_STEP, round->tmp->stat.st_size - start);

	while (fallocate(round->tmp->fd, 0, start, size))
		if (errno != EINTR)
			return fail_errno("reserve room for the entry");
	/* This is faster than faults, and fails if the file system only pretended to reserve. */
	if (madvise(round->tmp->map + start, size, MADV_POPULATE_WRITE) && errno == EFAULT)
		return fail(-ENOSPC, "the file system has no room for the entry");
	return 0;
}

static int reserve(struct shared_request *r, uint64_t total)
{
	struct shared_file *tmp = &r->tmp;
	struct reservation round = { tmp };
	uint64_t size = tmp->stat.st_size;
	void *map = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, tmp->fd, 0);
	int ret = 0;

	if (map == MAP_FAILED)
		return fail_errno("map the entry");
	tmp->map = map;
	for (; round.start < size && !ret; round.start += STEPS_PER_ROUND * RESERVE_STEP) {
		size_t steps = min_u64(div_up(size - round.start, RESERVE_STEP), STEPS_PER_ROUND);

		ret = shared_progress(r, 0, total);
		if (!ret)
			ret = workers_run(r->gmm->workers, steps, reserve_step, &round);
	}
	return ret;
}

static int fill(struct shared_request *r, char *data, struct read_target *targets, size_t count)
{
	const struct shared_table *table = r->tmp.table;
	struct gmm_load_opts opts = r->opts;
	bool wrote;

	if (!r->on_device)
		memcpy(r->tmp.map, table, table->size);
	for (size_t i = 0; i < count; i++) {
		targets[i].dst = data + (uintptr_t)targets[i].dst;
		targets[i].on_gpu = r->on_device;
	}
	opts.progress = shared_progress;
	opts.progress_arg = r;
	/* No process sees an unfinished entry, so there is no need to verify first. */
	opts.flags &= ~GMM_LOAD_VERIFY_FIRST;
	return load_read_targets(r->gmm, targets, count, &opts, &wrote);
}

static int write_entry(struct shared_request *r, const struct gmm_checkpoint *checkpoint,
		       const struct file_identity *identity, struct read_target *targets)
{
	int ret = shared_table_create(&r->tmp, checkpoint, identity, &r->opts, targets);
	uint64_t total = 0;
	size_t count = 0;
	char *data = NULL;

	if (ret)
		return ret;
	for (; count < checkpoint->entries.count && targets[count].entry; count++)
		total += targets[count].entry->size;
	r->total = total;
	r->tmp.table->flags |= r->on_device ? TABLE_ON_DEVICE : 0;
	ret = r->on_device ? shared_device_create(r, &data) : set_length(r) ?: reserve(r, total);
	if (ret)
		return fail_in(ret, "%s", r->on_device ? r->gmm->device->name : r->dir.path);
	if (!r->on_device)
		data = r->tmp.map + r->tmp.table->data_start;

	ret = shared_table_seal(r->tmp.table, checkpoint, r->gmm->workers);
	if (ret)
		return ret;
	ret = fill(r, data, targets, count);
	/* An ordinary load may well succeed if the files were being written. */
	r->final = ret && shared_table_is_fresh(r->tmp.table);
	return ret;
}

/* The sync is free on tmpfs. On a disk it keeps a crash from leaving a name without data. */
static int publish(struct shared_request *r)
{
	struct shared_file *tmp = &r->tmp;
	int ret = r->on_device ? shared_device_seal(r) : 0;

	if (ret)
		return ret;
	if ((tmp->map && mprotect(tmp->map, tmp->stat.st_size, PROT_READ)) || fdatasync(tmp->fd) ||
	    fstat(tmp->fd, &tmp->stat))
		return fail_errno("finish the entry");
	ret = lock_dir(r);
	if (!ret && renameat(r->dir.fd, r->tmp_name, r->dir.fd, r->entry_name))
		ret = fail_errno("name the entry");
	if (!ret)
		flock(tmp->fd, LOCK_SH | LOCK_NB);
	shared_unlock(&r->dir);
	return ret;
}

int shared_complete(struct shared_request *r, struct shared_file *entry)
{
	struct gmm_checkpoint *checkpoint = r->remote;
	struct read_target *targets;
	struct file_identity identity = {};
	struct backoff backoff = shared_backoff(r, 0);
	int ret = checkpoint ? 0 : shared_open_source(r->source, &backoff, &identity, &checkpoint);

	if (ret)
		return ret;
	targets = new_array(checkpoint->entries.count, sizeof(*targets));
	ret = checkpoint_check_readable(checkpoint, !(r->opts.flags & GMM_LOAD_NO_VERIFY));
	if (ret)
		error_prefix("%s", r->source);
	else
		ret = targets ? write_entry(r, checkpoint, &identity, targets) : no_memory();
	free(targets);
	if (!r->remote)
		gmm_checkpoint_close(checkpoint);
	if (ret)
		return ret;

	ret = publish(r);
	if (ret)
		return fail_in(ret, "%s", r->dir.path);
	*entry = r->tmp;
	r->tmp = SHARED_FILE_INIT;
	return 0;
}
