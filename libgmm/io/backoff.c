// SPDX-License-Identifier: MIT
#include <sys/file.h>
#include <unistd.h>

#include "core/error.h"
#include "io/backoff.h"

#define LONGEST_SLEEP_MS 20

int backoff_sleep(struct backoff *backoff)
{
	unsigned int ms = min_u64(1 + backoff->slept_ms / 8, LONGEST_SLEEP_MS);

	if (backoff->slept_ms >= backoff->limit_ms)
		return -ETIMEDOUT;
	if (backoff->fn && backoff->fn(backoff->arg, backoff->done, backoff->total))
		return fail(-ECANCELED, "it was cancelled");
	/* Jitter keeps processes that collided from retrying together. */
	usleep(ms * 1000 + hash_u64(gettid() + backoff->slept_ms) % 500);
	backoff->slept_ms += ms;
	return 0;
}

int backoff_flock(struct backoff *backoff, int fd, int how)
{
	int ret = 0;

	while (!ret && flock(fd, how | LOCK_NB))
		ret = errno == EWOULDBLOCK || errno == EINTR ? backoff_sleep(backoff) :
							       fail_errno("take a lock");
	return ret;
}
