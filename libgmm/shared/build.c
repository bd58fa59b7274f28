// SPDX-License-Identifier: MIT
/* Makes an entry. Of the processes that miss it at once, one does and the others wait. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/limits.h"
#include "core/workers.h"
#include "load/request.h"
#include "shared/attach.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* A maker keeps its draft's mtime moving. One that has been stopped is not waited for longer. */
#define STALL_SECONDS 30
#define POLL_MICROSECONDS 5000
#define LOCK_TIMEOUT_MS 10000

/* A signal makes tmpfs undo a whole fallocate(), so a long one might never finish. */
#define RESERVE_STEP (2 * MIB)
#define STEPS_PER_ROUND 128

int shared_progress(struct shared_request *r, uint64_t done, uint64_t total)
{
	r->done = done;
	r->total = total;
	if (r->draft.fd >= 0)
		futimens(r->draft.fd, NULL);
	if (r->opts.progress && r->opts.progress(r->opts.progress_arg, done, total))
		return fail(-ECANCELED, "cancelled");
	return 0;
}

static int on_progress(void *request, uint64_t done, uint64_t total)
{
	return shared_progress(request, done, total);
}

/* For a wait that the caller's callback can cancel. */
static struct backoff shared_backoff(struct shared_request *r, unsigned int limit_ms)
{
	return (struct backoff){ limit_ms, on_progress, r, r->done, r->total };
}

static int lock_folder(struct shared_request *r)
{
	struct backoff backoff = shared_backoff(r, LOCK_TIMEOUT_MS);
	int ret = shared_lock(&r->folder, &backoff);

	if (ret == -ETIMEDOUT)
		return fail(-EIO, "the process that has locked the folder has stalled");
	return ret;
}

static int await_maker(struct shared_request *r, int fd)
{
	struct stat st;
	int ret = 0;

	while (!ret && flock(fd, LOCK_SH | LOCK_NB)) {
		if (errno != EWOULDBLOCK || fstat(fd, &st))
			return fail_errno("wait for the entry");
		if (wall_clock() - nanoseconds(st.st_mtim) > STALL_SECONDS * NSEC_PER_SEC)
			return fail(-EIO, "the process that is making the entry has stalled");
		ret = shared_progress(r, 0, max_u64(st.st_size, 1));
		usleep(POLL_MICROSECONDS);
	}
	return ret;
}

/* Leaves @other open if somebody else has the draft. */
static int claim_locked(struct shared_request *r, struct shared_file *other)
{
	if (!shared_file_open(other, &r->folder, r->draft_name) &&
	    flock(other->fd, LOCK_SH | LOCK_NB))
		return 0;
	shared_file_close(other);
	unlinkat(r->folder.fd, r->draft_name, 0);

	r->draft.fd = openat(r->folder.fd, r->draft_name,
			     O_RDWR | O_CREAT | O_EXCL | O_NOATIME | O_CLOEXEC, S_IRUSR);
	if (r->draft.fd < 0 || flock(r->draft.fd, LOCK_EX | LOCK_NB))
		return fail_errno("create an entry");
	return 0;
}

int shared_claim(struct shared_request *r)
{
	struct shared_file other = SHARED_FILE_INIT;
	int ret = lock_folder(r);

	if (!ret)
		ret = claim_locked(r, &other);
	shared_unlock(&r->folder);
	if (!ret && other.fd >= 0)
		ret = await_maker(r, other.fd);
	shared_file_close(&other);
	return ret ? fail_in(ret, "%s", r->folder.path) : 0;
}

/* Nobody else touches the name while the draft is locked. A forked child may share the lock. */
void shared_abandon(struct shared_request *r)
{
	if (r->draft.fd >= 0) {
		unlinkat(r->folder.fd, r->draft_name, 0);
		flock(r->draft.fd, LOCK_UN);
	}
	shared_file_close(&r->draft);
}

/* From here on its length counts against the budget. */
static int set_length(struct shared_request *r)
{
	const struct table *table = r->draft.table;
	uint64_t bytes = align_up(table->data_start + table->data_size, page_size());
	struct rlimit limit;
	int ret;

	if (!getrlimit(RLIMIT_FSIZE, &limit) && bytes > limit.rlim_cur)
		return fail(-ENOSPC, "the entry is larger than \"ulimit -f\" allows");
	ret = lock_folder(r);
	if (!ret)
		ret = shared_make_room(&r->folder, r->entry_name, bytes);
	if (!ret && (ftruncate(r->draft.fd, bytes) || fstat(r->draft.fd, &r->draft.stat)))
		ret = fail_errno("size the entry");
	shared_unlock(&r->folder);
	return ret;
}

struct reservation {
	const struct shared_file *draft;
	uint64_t start;
};

/* A store to a page that the file system has no room for would be a SIGBUS. */
static int reserve_step(void *arg, size_t step)
{
	const struct reservation *round = arg;
	uint64_t start = round->start + step * RESERVE_STEP;
	size_t size = min_u64(RESERVE_STEP, round->draft->stat.st_size - start);

	while (fallocate(round->draft->fd, 0, start, size))
		if (errno != EINTR)
			return fail_errno("reserve room for the entry");
	/* Faster than faults, and an error where the reservation was only pretended. */
	if (madvise(round->draft->map + start, size, MADV_POPULATE_WRITE) && errno == EFAULT)
		return fail(-ENOSPC, "the file system has no room for the entry");
	return 0;
}

static int reserve(struct shared_request *r, uint64_t total)
{
	struct shared_file *draft = &r->draft;
	struct reservation round = { draft };
	uint64_t size = draft->stat.st_size;
	void *map = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, draft->fd, 0);
	int ret = 0;

	if (map == MAP_FAILED)
		return fail_errno("map the entry");
	draft->map = map;
	for (; round.start < size && !ret; round.start += STEPS_PER_ROUND * RESERVE_STEP) {
		size_t steps = min_u64(div_up(size - round.start, RESERVE_STEP), STEPS_PER_ROUND);

		ret = shared_progress(r, 0, total);
		if (!ret)
			ret = workers_run(r->gmm->workers, steps, reserve_step, &round);
	}
	return ret;
}

static int fill(struct shared_request *r, struct target *targets, size_t count)
{
	const struct table *table = r->draft.table;
	struct gmm_load_opts opts = r->opts;
	bool wrote;

	memcpy(r->draft.map, table, table->size);
	for (size_t i = 0; i < count; i++)
		targets[i].dst = r->draft.map + table->data_start + table->tensors[i].offset;
	opts.progress = on_progress;
	opts.progress_arg = r;
	/* Nobody sees a draft, so nothing is gained by reading twice. */
	opts.flags &= ~GMM_LOAD_VERIFY_FIRST;
	return read_targets(r->gmm, targets, count, &opts, &wrote);
}

static int write_draft(struct shared_request *r, const struct gmm_checkpoint *checkpoint,
		       const struct stamp *stamp, struct target *targets)
{
	int ret = table_make(&r->draft, checkpoint, stamp, &r->opts, targets);
	uint64_t total = 0;
	size_t count = 0;

	if (ret)
		return ret;
	for (; count < checkpoint->entries.count && targets[count].entry; count++)
		total += entry_bytes(targets[count].entry);
	r->total = total;
	ret = set_length(r);
	if (!ret)
		ret = reserve(r, total);
	if (ret)
		return fail_in(ret, "%s", r->folder.path);

	ret = table_seal(r->draft.table, checkpoint, r->gmm->workers);
	if (ret)
		return ret;
	ret = fill(r, targets, count);
	/* An ordinary load may well succeed if the files were being written. */
	r->final = ret && table_is_fresh(r->draft.table);
	return ret;
}

/* The sync costs tmpfs nothing. On a disk it keeps a crash from leaving a name without data. */
static int publish(struct shared_request *r)
{
	struct shared_file *draft = &r->draft;
	int ret;

	if (mprotect(draft->map, draft->stat.st_size, PROT_READ) || fdatasync(draft->fd) ||
	    fstat(draft->fd, &draft->stat))
		return fail_errno("finish the entry");
	ret = lock_folder(r);
	if (!ret && renameat(r->folder.fd, r->draft_name, r->folder.fd, r->entry_name))
		ret = fail_errno("name the entry");
	if (!ret)
		flock(draft->fd, LOCK_SH | LOCK_NB);
	shared_unlock(&r->folder);
	return ret;
}

int shared_complete(struct shared_request *r, struct shared_file *entry)
{
	struct gmm_checkpoint *checkpoint;
	struct target *targets;
	struct stamp stamp;
	struct backoff backoff = shared_backoff(r, 0);
	int ret = source_open(r->source, &backoff, &stamp, &checkpoint);

	if (ret)
		return ret;
	targets = new_array(checkpoint->entries.count, sizeof(*targets));
	ret = checkpoint_check_readable(checkpoint, !(r->opts.flags & GMM_LOAD_NO_VERIFY));
	if (ret)
		error_prefix("%s", r->source);
	else
		ret = targets ? write_draft(r, checkpoint, &stamp, targets) : no_memory();
	free(targets);
	gmm_checkpoint_close(checkpoint);
	if (ret)
		return ret;

	ret = publish(r);
	if (ret)
		return fail_in(ret, "%s", r->folder.path);
	*entry = r->draft;
	r->draft = SHARED_FILE_INIT;
	return 0;
}
