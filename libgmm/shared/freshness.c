// SPDX-License-Identifier: MIT
/* Checks, without reading them, whether an entry's files have changed since it was built. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "checkpoint/components.h"
#include "io/path.h"
#include "io/url.h"
#include "shared/shared.h"

/* Longer than a tick of the clock for file times, with and without fractions of a second. */
#define FINE_TICK (NSEC_PER_SEC / 40)
#define COARSE_TICK (2 * NSEC_PER_SEC + FINE_TICK)
#define OPEN_TRIES 3

/* Includes the ctime, because a copy can restore the mtime. */
struct file_identity shared_identity(const struct stat *st)
{
	return (struct file_identity){ st->st_dev, st->st_ino, st->st_size,
				       nanoseconds(st->st_mtim), nanoseconds(st->st_ctim) };
}

struct file_identity shared_source_identity(struct source *source)
{
	return source_is_file(source) ? shared_identity(&source_as_file(source)->stat) :
					(struct file_identity){};
}

bool shared_identity_matches(const struct file_identity *identity, const char *path)
{
	struct file_identity now;
	struct stat st;

	if (!memcmp(identity, &(struct file_identity){}, sizeof(*identity)))
		return true;
	if (stat(path, &st))
		return false;
	now = shared_identity(&st);
	return !memcmp(&now, identity, sizeof(now));
}

int64_t shared_wall_clock(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return nanoseconds(now);
}

/* Resolves only the directory: shards are next to an index's link, not next to its target. */
static int make_absolute(const char *path, char source[PATH_MAX])
{
	const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
	char *dir = path_beside(path, "."), real[PATH_MAX];
	int ret = 0;

	if (!dir)
		return no_memory();
	if (!realpath(dir, real))
		ret = fail_errno("open");
	else if (snprintf(source, PATH_MAX, "%s/%s", real[1] ? real : "", name) >= PATH_MAX)
		ret = fail(-EINVAL, "the path is too long");
	free(dir);
	return ret;
}

int shared_find_source(const char *path, char source[PATH_MAX])
{
	char *found;
	int ret = checkpoint_locate(path, NULL, &found);

	if (ret)
		return url_is_url(path) ? ret : fail_in(ret, "%s", path);
	if (url_is_url(found))
		gmm_redact(found, source, PATH_MAX);
	else if (components_is_pipeline(found))
		ret = fail(-EOPNOTSUPP, "a pipeline cannot be cached whole; name a component");
	else
		ret = make_absolute(found, source);
	free(found);
	return ret ? fail_in(ret, "%s", path) : 0;
}

/*
 * Returns for how long after @now a write might not change the times. A time far in the future is
 * from another clock.
 */
static int64_t racy_for(struct file_identity identity, int64_t now)
{
	int64_t tick = identity.changed % NSEC_PER_SEC ? FINE_TICK : COARSE_TICK;

	return identity.changed > now - tick && identity.changed < now + tick ?
		       identity.changed + tick - now :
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

int shared_open_source(const char *source, struct backoff *backoff, struct file_identity *identity,
		       struct gmm_checkpoint **out)
{
	for (int tries = 0; tries < OPEN_TRIES; tries++) {
		int64_t now = shared_wall_clock(), wait;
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

		*identity = shared_identity(&st);
		wait = racy_for(*identity, now);
		for (size_t i = 0; i < checkpoint->nr_shards; i++) {
			const struct file_identity shard =
				shared_source_identity(checkpoint->shards[i].source);

			wait = max_u64(wait, racy_for(shard, now));
		}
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
