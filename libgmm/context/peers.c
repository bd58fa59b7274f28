// SPDX-License-Identifier: MIT
#include <unistd.h>

#include "context/peers.h"

unsigned int context_forks;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the variables below */
static struct list contexts = { &contexts, &contexts }; /* in serial order */
static uint64_t last_serial;
static _Atomic uint64_t only_serial; /* if the list has exactly one; read without the lock */

DEFINE_FORK_LOCK(lock)

static void in_child(void)
{
	context_forks++;
	list_init(&contexts);
	only_serial = 0;
	pthread_mutex_unlock(&lock);
}

int peers_init(void)
{
	return pthread_atfork(fork_prepare, fork_parent, in_child);
}

static void update_only_serial(void)
{
	bool one = !list_empty(&contexts) && contexts.next == contexts.prev;

	only_serial = one ? list_first(&contexts, struct gmm, peers)->serial : 0;
}

void peers_add(struct gmm *gmm)
{
	pthread_mutex_lock(&lock);
	gmm->serial = ++last_serial;
	list_add_tail(&gmm->peers, &contexts);
	update_only_serial();
	pthread_mutex_unlock(&lock);
}

void peers_remove(struct gmm *gmm)
{
	if (!gmm->serial)
		return;
	pthread_mutex_lock(&lock);
	list_del(&gmm->peers);
	update_only_serial();
	pthread_mutex_unlock(&lock);

	while (gmm->peer_refs)
		usleep(50);
}

/* Returns a reference to the first context, other than @except, with a serial in the range. */
static struct gmm *get_first(uint64_t least, uint64_t most, const struct gmm *except)
{
	struct gmm *gmm, *found = NULL;

	pthread_mutex_lock(&lock);
	list_for_each_entry(gmm, &contexts, peers) {
		if (gmm != except && gmm->serial >= least && gmm->serial <= most) {
			gmm->peer_refs++;
			found = gmm;
			break;
		}
	}
	pthread_mutex_unlock(&lock);
	return found;
}

struct gmm *peers_get(uint64_t serial)
{
	return get_first(serial, serial, NULL);
}

void peers_put(struct gmm *peer)
{
	if (peer)
		peer->peer_refs--;
}

struct gmm *peers_next(const struct gmm *gmm, struct gmm *previous)
{
	uint64_t least = previous ? previous->serial + 1 : 0;

	peers_put(previous);
	return only_serial == gmm->serial ? NULL : get_first(least, UINT64_MAX, gmm);
}
