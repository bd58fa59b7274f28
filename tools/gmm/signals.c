// SPDX-License-Identifier: MIT
#include <signal.h>
#include <stdatomic.h>

#include "cli.h"

static atomic_int caught;

static void note_signal(int signal)
{
	caught = signal;
}

/* A second signal is not caught, and one that nohup ignores stays so. */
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
