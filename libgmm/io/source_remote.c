// SPDX-License-Identifier: MIT
/* What the sources share whose reads are requests: URLs and the caller's stores. */
#include "io/source.h"

static __thread const struct source_load *current_load;

void source_set_load(const struct source_load *load)
{
	current_load = load;
}

bool source_is_loading(void)
{
	return current_load;
}

int source_poll(void)
{
	return current_load ? current_load->poll(current_load->arg) : 0;
}

uint64_t source_unknown_version(void)
{
	static _Atomic uint64_t calls;

	return hash_u64(++calls);
}

enum residency source_remote_probe(struct source *s, uint64_t offset, uint64_t size)
{
	return RESIDENCY_REMOTE;
}

int source_remote_get_direct(struct source *s)
{
	return -1;
}
