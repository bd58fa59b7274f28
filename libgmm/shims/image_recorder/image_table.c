// SPDX-License-Identifier: MIT
/*
 * The records, by owner. A process has a few thousand at most.
 *
 * table_lock is never held across a driver call, since loads come from constructors, under the
 * loader's lock, and the driver may need that lock too. search_lock comes before it, and keeps
 * libraries from being unloaded while the driver is asked about them.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "internal.h"

static pthread_mutex_t search_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct record *records;
static size_t count, capacity;
static atomic_bool distrusted;

static void lock(void)
{
	pthread_mutex_lock(&table_lock);
}

static void unlock(void)
{
	pthread_mutex_unlock(&table_lock);
}

/* A search changes nothing outside table_lock, so the child may forget one. */
static void after_fork(void)
{
	pthread_mutex_init(&search_lock, NULL);
	unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(lock, unlock, after_fork);
}

/* Some calls will go unseen, so no record can be known to be current. */
void table_distrust(void)
{
	distrusted = true;
}

static struct record *find(enum owner owner, const void *handle)
{
	for (size_t i = count; i--;)
		if (records[i].handle == handle && records[i].owner == owner)
			return &records[i];
	return NULL;
}

static struct record *append(void)
{
	if (count == capacity) {
		size_t more = capacity ? 2 * capacity : 64;
		struct record *grown = reallocarray(records, more, sizeof(*records));

		if (!grown)
			return NULL;
		records = grown;
		capacity = more;
	}
	records[count] = (struct record){};
	return &records[count++];
}

/* Takes the image over. An unknown one counts too: it ousts the handle's last owner. */
void table_put(struct record record)
{
	struct image spare = record.image;
	struct record *slot;

	lock();
	slot = find(record.owner, record.handle) ?: append();
	if (slot) {
		spare = slot->image;
		*slot = record;
	}
	unlock();
	image_free(spare);
}

bool table_get(enum owner owner, const void *handle, struct record *out)
{
	const struct record *record;

	lock();
	record = distrusted ? NULL : find(owner, handle);
	if (record)
		*out = *record;
	unlock();
	return record;
}

/* Removes a record, whose image is then the caller's. */
bool table_take(enum owner owner, const void *handle, struct record *out)
{
	struct record *record;

	if (owner == OWNER_LIBRARY)
		pthread_mutex_lock(&search_lock);
	lock();
	record = find(owner, handle);
	if (record) {
		*out = *record;
		*record = records[--count];
	}
	unlock();
	if (owner == OWNER_LIBRARY)
		pthread_mutex_unlock(&search_lock);
	return record;
}

void table_note_globals(enum owner owner, const void *handle, unsigned long long context)
{
	struct record *record;

	lock();
	record = find(owner, handle);
	if (owner == OWNER_MODULE && (!record || record->context != context)) {
		record = find(OWNER_LENT, handle) ?: append();
		if (record)
			*record = (struct record){ OWNER_LENT, handle, .context = context };
		else
			table_distrust();
	}
	if (record)
		record->globals = true;
	unlock();
}

static CUlibrary known_lender(CUmodule module, unsigned long long context)
{
	for (size_t i = 0; i < count; i++)
		if (records[i].module == module && records[i].context == context)
			return (CUlibrary)records[i].handle;
	return NULL;
}

/* Newest first. A module's unload may move a record down, to be asked about twice. */
static CUlibrary search(bool (*lends)(CUlibrary, void *), void *data)
{
	for (size_t i = count; i--;) {
		CUlibrary library;
		bool found;

		if (i >= count || records[i].owner != OWNER_LIBRARY)
			continue;
		library = (CUlibrary)records[i].handle;
		unlock();
		found = lends(library, data);
		lock();
		if (found)
			return library;
	}
	return NULL;
}

/* Finds the library whose module this is. @lends, which may call the driver, tells. */
bool table_find_lender(CUmodule module, unsigned long long context,
		       bool (*lends)(CUlibrary, void *), void *data, struct record *out)
{
	struct record *record = NULL;

	pthread_mutex_lock(&search_lock);
	lock();
	if (!distrusted)
		record = find(OWNER_LIBRARY, known_lender(module, context) ?: search(lends, data));
	if (record) {
		record->module = module;
		record->context = context;
		*out = *record;
	}
	unlock();
	pthread_mutex_unlock(&search_lock);
	return record;
}
