// SPDX-License-Identifier: MIT
/* Tells, without reading them, whether an entry's files are still those that it was made from. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "shared/attach.h"

/* Above a tick of the clock that files are stamped with; and of those that keep no fractions. */
#define FINE_TICK (NSEC_PER_SEC / 40)
#define COARSE_TICK (2 * NSEC_PER_SEC + FINE_TICK)
#define OPEN_TRIES 3

/* The ctime is there because a copy can put the mtime back. */
struct stamp stamp_of(const struct stat *st)
{
	return (struct stamp){ st->st_dev, st->st_ino, st->st_size, nanoseconds(st->st_mtim),
			       nanoseconds(st->st_ctim) };
}

bool stamp_holds(const struct stamp *stamp, const char *path)
{
	struct stamp now;
	struct stat st;

	if (stat(path, &st))
		return false;
	now = stamp_of(&st);
	return !memcmp(&now, stamp, sizeof(now));
}

int64_t wall_clock(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return nanoseconds(now);
}

/* Only the folder is resolved: shards lie beside an index's link, not beside what it leads to. */
static int make_absolute(const char *path, char source[PATH_MAX])
{
	const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
	char *folder = path_beside(path, "."), real[PATH_MAX];
	int ret = 0;

	if (!folder)
		return no_memory();
	if (!realpath(folder, real))
		ret = fail_errno("open");
	else if (snprintf(source, PATH_MAX, "%s/%s", real[1] ? real : "", name) >= PATH_MAX)
		ret = fail(-EINVAL, "the path is too long");
	free(folder);
	return ret;
}

int source_find(const char *path, char source[PATH_MAX])
{
	char *found;
	int ret = locate(path, &found);

	if (!ret) {
		ret = make_absolute(found, source);
		free(found);
	}
	return ret ? fail_in(ret, "%s", path) : 0;
}

/* For how long after @now a write could leave this stamp as it is. Far ahead is another clock. */
static int64_t unsettled_for(struct stamp stamp, int64_t now)
{
	int64_t tick = stamp.changed % NSEC_PER_SEC ? FINE_TICK : COARSE_TICK;

	return stamp.changed > now - tick && stamp.changed < now + tick ?
		       stamp.changed + tick - now :
		       0;
}

/* One tick of a fine clock is too short to be worth cancelling. */
static int pause_for(int64_t time, struct backoff backoff)
{
	int ret;

	backoff.limit_ms = div_up(time, NSEC_PER_SEC / 1000);
	if (time <= 2 * FINE_TICK)
		backoff.fn = NULL;
	while (!(ret = backoff_sleep(&backoff)))
		;
	return ret == -ETIMEDOUT ? 0 : ret;
}

int source_open(const char *source, struct backoff *backoff, struct stamp *stamp,
		struct gmm_checkpoint **out)
{
	for (int tries = 0; tries < OPEN_TRIES; tries++) {
		int64_t now = wall_clock(), wait;
		struct gmm_checkpoint *checkpoint;
		struct stat st;
		int ret;

		if (stat(source, &st)) {
			ret = fail_errno("open");
			return fail_in(ret, "%s", source);
		}
		ret = gmm_checkpoint_open(source, &checkpoint);
		if (ret)
			return ret;

		*stamp = stamp_of(&st);
		wait = unsettled_for(*stamp, now);
		for (size_t i = 0; i < checkpoint->nr_shards; i++)
			wait = max_u64(wait,
				       unsettled_for(stamp_of(&checkpoint->shards[i].stat), now));
		if (!wait) {
			*out = checkpoint;
			return 0;
		}
		gmm_checkpoint_close(checkpoint);
		ret = pause_for(wait, *backoff);
		if (ret)
			return ret;
	}
	return fail(-EBADMSG, "%s keeps changing", source);
}
