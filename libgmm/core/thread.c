// SPDX-License-Identifier: MIT
#include <signal.h>

#include "core/error.h"
#include "core/thread.h"

int thread_start(pthread_t *thread, const char *name, void *(*fn)(void *), void *arg)
{
	sigset_t blocked, old;
	int err;

	/* A fault in a host kernel should still reach the application's handler. */
	sigfillset(&blocked);
	sigdelset(&blocked, SIGSEGV);
	sigdelset(&blocked, SIGBUS);
	sigdelset(&blocked, SIGFPE);
	sigdelset(&blocked, SIGILL);

	pthread_sigmask(SIG_SETMASK, &blocked, &old);
	err = pthread_create(thread, NULL, fn, arg);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	if (err) {
		errno = err;
		return fail(-ENOMEM, "cannot start a thread: %m");
	}
	pthread_setname_np(*thread, name);
	return 0;
}
