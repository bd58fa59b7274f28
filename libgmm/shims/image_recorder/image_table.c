// SPDX-License-Identifier: MIT
/*
 * The recorded images, by owner. A process has a few thousand at most.
 *
 * table_lock is never held across a driver call: constructors load images under the loader's lock,
 * and the driver may need that lock too. search_lock is taken before table_lock, and keeps
 * libraries from being unloaded while the driver is queried about them.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "internal.h"

static pthread_mutex_t search_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct record *records;
static size_t count, capacity;
static atomic_bool disabled;

static void lock(void)
{
	pthread_mutex_lock(&table_lock);
}

static void unlock(void)
{
	pthread_mutex_unlock(&table_lock);
}

/* A search changes nothing outside table_lock, so the child can abandon one. */
static void after_fork(void)
{
	pthread_mutex_init(&search_lock, NULL);
	unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(lock, unlock, after_fork);
}

/* Makes every lookup fail. Some calls will not be intercepted, so any record may be outdated. */
void table_disable(void)
{
	disabled = true;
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

/* Takes ownership of the image. An unknown image is stored too, to replace the handle's old one. */
void table_put(struct record record)
{
	struct image unused = record.image;
	struct record *slot;

	lock();
	slot = find(record.owner, record.handle) ?: append();
	if (slot) {
		unused = slot->image;
		*slot = record;
	}
	unlock();
	image_free(unused);
}

bool table_get(enum owner owner, const void *handle, struct record *out)
{
	const struct record *record;

	lock();
	record = disabled ? NULL : find(owner, handle);
	if (record)
		*out = *record;
	unlock();
	return record;
}

/* Removes and returns a record, or a zeroed one if there is none. The caller owns its image. */
struct record table_remove(enum owner owner, const void *handle)
{
	struct record *record, removed = {};

	if (owner == OWNER_LIBRARY)
		pthread_mutex_lock(&search_lock);
	lock();
	record = find(owner, handle);
	if (record) {
		removed = *record;
		*record = records[--count];
	}
	unlock();
	if (owner == OWNER_LIBRARY)
		pthread_mutex_unlock(&search_lock);
	return removed;
}

void table_note_globals(enum owner owner, const void *handle, unsigned long long context)
{
	struct record *record;

	lock();
	record = find(owner, handle);
	if (owner == OWNER_MODULE && (!record || record->context != context)) {
		record = find(OWNER_LIBRARY_MODULE, handle) ?: append();
		if (record)
			*record =
				(struct record){ OWNER_LIBRARY_MODULE, handle, .context = context };
		else
			table_disable();
	}
	if (record)
		record->globals = true;
	unlock();
}

static CUlibrary cached_library(CUmodule module, unsigned long long context)
{
	for (size_t i = 0; i < count; i++)
		if (records[i].module == module && records[i].context == context)
			return (CUlibrary)records[i].handle;
	return NULL;
}

/*
 * Searches from the newest. Caller holds both locks; table_lock is dropped around @owns. A module's
 * unload may meanwhile move a record down, which is then tested twice.
 */
static CUlibrary search(bool (*owns)(CUlibrary, void *), void *data)
{
	for (size_t i = count; i--;) {
		CUlibrary library;
		bool found;

		if (i >= count || records[i].owner != OWNER_LIBRARY)
			continue;
		library = (CUlibrary)records[i].handle;
		unlock();
		found = owns(library, data);
		lock();
		if (found)
			return library;
	}
	return NULL;
}

/* Finds the library that owns @module. @owns tests one library, and may call the driver. */
bool table_find_library(CUmodule module, unsigned long long context,
			bool (*owns)(CUlibrary, void *), void *data, struct record *out)
{
	struct record *record = NULL;

	pthread_mutex_lock(&search_lock);
	lock();
	if (!disabled)
		record = find(OWNER_LIBRARY, cached_library(module, context) ?: search(owns, data));
	if (record) {
		record->module = module;
		record->context = context;
		*out = *record;
	}
	unlock();
	pthread_mutex_unlock(&search_lock);
	return record;
}
