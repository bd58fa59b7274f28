// SPDX-License-Identifier: MIT
/* Delays SIGHUP, SIGINT and SIGTERM, so that a command can clean up first. */
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "cli.h"

/* The time allowed for cleaning up. Then the signal terminates even a command that is waiting. */
#define GRACE_SECONDS 4

static atomic_int caught;

static void end_grace(int signal)
{
	raise(caught);
}

static void note_signal(int signal)
{
	caught = signal;
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = end_grace }, NULL);
	alarm(GRACE_SECONDS);
}

/* A second signal is not caught, and a signal that is ignored, as under nohup, stays ignored. */
void catch_signals(void)
{
	static const int signals[] = { SIGHUP, SIGINT, SIGTERM };
	struct sigaction action = { .sa_handler = note_signal,
				    .sa_flags = SA_RESETHAND | SA_RESTART };
	struct sigaction old;

	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		if (!sigaction(signals[i], NULL, &old) && old.sa_handler != SIG_IGN)
			sigaction(signals[i], &action, NULL);
}

int caught_signal(void)
{
	return caught;
}

int cancel_commit_on_signal(void *unused, uint64_t done, uint64_t total)
{
	return done == total && caught;
}
