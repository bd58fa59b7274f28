// SPDX-License-Identifier: MIT
#include <pthread.h>

#include "core/fork.h"

unsigned int fork_depth;

static void in_child(void)
{
	fork_depth++;
}

int fork_init(void)
{
	return pthread_atfork(NULL, NULL, in_child);
}
