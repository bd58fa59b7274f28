// SPDX-License-Identifier: MIT
/* Lists the shared cache's entries, and evicts them. */
#include <dirent.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "core/limits.h"
#include "io/url.h"
#include "shared/shared.h"

#define SCAN_LOCK_TIMEOUT_MS 2000

struct listed_entry {
	char name[SHARED_NAME_MAX];
	struct gmm_shared_entry entry; /* owns its @source, @device and @holders */
	int64_t used;
	bool chosen;
};

struct entry_list {
	const struct shared_dir *dir;
	VEC(struct listed_entry) items; /* in the order of eviction */
	uint64_t bytes; /* of unfinished entries, and of those not chosen for eviction */
	bool unlocked; /* so a file that looks abandoned may be just being claimed */
};

/* The directory may have other files too. */
static bool is_named(const char *name, const char *suffix)
{
	return strspn(name, "0123456789abcdef") == KEY_DIGITS && !strcmp(name + KEY_DIGITS, suffix);
}

static bool can_lock(const struct shared_file *file, int how)
{
	return !flock(file->fd, how | LOCK_NB) && !flock(file->fd, LOCK_UN);
}

/* A device entry takes none of the budget or the file system, so evicting it would make no room. */
static uint64_t charged(const struct listed_entry *item)
{
	return item->entry.device ? 0 : item->entry.bytes;
}

static int add_entry(struct entry_list *list, const char *name, struct shared_file *file)
{
	int ret = vec_reserve(&list->items, list->items.count + 1);
	char device[DEVICE_NAME_SIZE] = "";
	const struct shared_table *table;
	struct holder_list holders = {};
	struct listed_entry *item;

	if (!ret)
		ret = shared_table_read(file);
	if (ret && ret != -EBADMSG)
		return ret;
	if (!ret && (file->table->flags & TABLE_ON_DEVICE))
		ret = shared_device_name(file, file->table, device);
	table = ret ? NULL : file->table;
	ret = table && *device ? shared_holders_find(list->dir->fd, file->stat.st_ino, &holders) :
				 0;
	if (ret || (table && *device && !holders.pids.count)) {
		/* An importer has the entry's lock before it listens. */
		if (!ret && !list->unlocked && can_lock(file, LOCK_EX))
			unlinkat(list->dir->fd, name, 0);
		free(holders.pids.at);
		return ret;
	}

	item = &list->items.at[list->items.count++];
	memcpy(item->name, name, sizeof(item->name));
	item->used = nanoseconds(file->stat.st_atim);
	item->entry = (struct gmm_shared_entry){
		.size = sizeof(item->entry),
		.source = strdup(table ? shared_table_source(table) : name),
		.bytes = file->stat.st_size,
		.tensors = table ? table->nr_tensors : 0,
		.last_used = file->stat.st_atim.tv_sec,
		.dtype = table ? table->dtype : 0,
		.attached = !can_lock(file, LOCK_EX),
		.stale = !table || !shared_table_is_fresh(table),
	};
	if (holders.pids.count) {
		item->entry.bytes = table->data_size;
		item->entry.device = strdup(device);
		item->entry.holders = holders.pids.at;
		item->entry.nr_holders = holders.pids.count;
		if (!item->entry.device)
			return no_memory();
	}
	list->bytes += charged(item);
	return item->entry.source ? 0 : no_memory();
}

static int add_file(struct entry_list *list, const char *name)
{
	struct shared_file file;
	int ret = shared_file_open(&file, list->dir, name);

	if (!ret && is_named(name, ENTRY_ENDING))
		ret = add_entry(list, name, &file);
	else if (!ret && !list->unlocked && can_lock(&file, LOCK_SH))
		unlinkat(list->dir->fd, name, 0); /* its builder has died */
	else if (!ret)
		list->bytes += file.stat.st_size;
	shared_file_close(&file);
	return ret == -ENOENT ? 0 : ret;
}

/* Evicting an attached entry frees no memory yet, so those sort last. */
static int by_eviction(const void *left, const void *right)
{
	const struct listed_entry *a = left, *b = right;

	if (a->entry.stale != b->entry.stale)
		return compare(b->entry.stale, a->entry.stale);
	if (a->entry.attached != b->entry.attached)
		return compare(a->entry.attached, b->entry.attached);
	return compare(a->used, b->used);
}

int shared_is_ours(const struct dirent *file)
{
	return is_named(file->d_name, ENTRY_ENDING) || is_named(file->d_name, TMP_ENDING);
}

static int list_entries(struct entry_list *list)
{
	struct dirent **files;
	int count = scandirat(list->dir->fd, ".", &files, shared_is_ours, NULL), ret = 0;

	if (count < 0)
		return fail_errno("list the directory");
	for (int i = 0; i < count; i++) {
		if (!ret)
			ret = add_file(list, files[i]->d_name);
		free(files[i]);
	}
	free(files);
	vec_sort(&list->items, by_eviction);
	return ret;
}

#define for_each_item(item, list) \
	for (size_t i_ = 0; i_ < (list)->items.count && ((item) = &(list)->items.at[i_]); i_++)

static void release_list(struct entry_list *list)
{
	struct listed_entry *item;

	for_each_item(item, list) {
		free((char *)item->entry.source);
		free((char *)item->entry.device);
		free((uint32_t *)item->entry.holders);
	}
	free(list->items.at);
}

static void choose(struct entry_list *list, struct listed_entry *item)
{
	if (!item->chosen)
		list->bytes -= charged(item);
	item->chosen = true;
}

static void choose_down_to(struct entry_list *list, uint64_t bytes)
{
	struct listed_entry *item;

	for_each_item(item, list)
		if (list->bytes > bytes && charged(item))
			choose(list, item);
}

static int evict_chosen(const struct entry_list *list)
{
	struct listed_entry *item;

	for_each_item(item, list)
		if (item->chosen && unlinkat(list->dir->fd, item->name, 0) && errno != ENOENT)
			return fail_errno("evict an entry");
	return 0;
}

uint64_t shared_budget(const struct shared_dir *dir)
{
	return dir->budget ? dir->budget : limits_memory() / 2;
}

static int fit_budget(struct entry_list *list, uint64_t bytes)
{
	uint64_t budget = shared_budget(list->dir);

	if (bytes > budget)
		return fail(-ENOSPC,
			    "the entry needs %" PRIu64 " bytes, and the budget is %" PRIu64
			    "; raise GMM_SHARED_BUDGET",
			    bytes, budget);
	choose_down_to(list, budget - bytes);
	if (list->bytes > budget - bytes)
		return fail(-ENOSPC,
			    "other entries that are being made take %" PRIu64
			    " bytes of the budget of %" PRIu64 "; raise GMM_SHARED_BUDGET",
			    list->bytes, budget);
	return 0;
}

static int fit_file_system(struct entry_list *list, uint64_t bytes)
{
	struct statvfs fs;
	uint64_t room;
	struct listed_entry *item;

	/* A tmpfs without a limit says that it has no blocks. */
	if (fstatvfs(list->dir->fd, &fs) || !fs.f_blocks)
		return 0;
	room = (uint64_t)fs.f_bavail * fs.f_frsize;
	for_each_item(item, list)
		if (item->chosen && !item->entry.attached)
			room += charged(item);
	for_each_item(item, list) {
		if (room < bytes && !item->chosen && !item->entry.attached && charged(item)) {
			choose(list, item);
			room += item->entry.bytes;
		}
	}
	if (room < bytes)
		return fail(-ENOSPC,
			    "the entry needs %" PRIu64
			    " bytes, and the file system has room for %" PRIu64
			    "; enlarge it (in Docker, with --shm-size) or set GMM_SHARED_DIR",
			    bytes, room);
	return 0;
}

int shared_make_room(const struct shared_dir *dir, const char *name, uint64_t bytes)
{
	struct entry_list list = { dir };
	int ret = list_entries(&list);
	struct listed_entry *item;

	for_each_item(item, &list)
		if (!strcmp(item->name, name))
			choose(&list, item);
	if (!ret)
		ret = fit_budget(&list, bytes);
	if (!ret)
		ret = fit_file_system(&list, bytes);
	if (!ret)
		ret = evict_chosen(&list);
	release_list(&list);
	return ret;
}

typedef void (*chooser_fn)(struct entry_list *list, const char *source);

static int scan_locked(struct entry_list *list, chooser_fn chooser, const char *source)
{
	int ret = shared_lock(list->dir, &(struct backoff){ SCAN_LOCK_TIMEOUT_MS });

	/* Entries can be listed and evicted without the lock, if its holder is stopped. */
	list->unlocked = ret == -ETIMEDOUT;
	if (!ret || list->unlocked)
		ret = list_entries(list);
	if (!ret && chooser) {
		chooser(list, source);
		ret = evict_chosen(list);
	}
	shared_unlock(list->dir);
	return ret ? fail_in(ret, "%s", list->dir->path) : 0;
}

/*
 * Evicts what @chooser chooses, and passes each to @fn; without a chooser, passes every entry.
 * Returns how many. @fn may block, so no lock is held during the calls.
 */
static int scan_entries(const struct gmm_shared_opts *opts, chooser_fn chooser, const char *source,
			gmm_shared_fn fn, void *arg)
{
	struct shared_dir dir;
	struct entry_list list = { &dir };
	int ret = shared_configure(&dir, opts);
	struct listed_entry *item;

	if (!ret)
		ret = shared_open(&dir, false);
	if (ret == -ENOENT)
		return 0;
	if (!ret)
		ret = scan_locked(&list, chooser, source);
	shared_close(&dir);

	for_each_item(item, &list) {
		if (ret < 0 || (chooser && !item->chosen))
			continue;
		if (fn)
			fn(arg, &item->entry);
		ret++;
	}
	release_list(&list);
	return ret;
}

int gmm_shared_list(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg)
{
	int ret = fn ? scan_entries(opts, NULL, NULL, fn, arg) : fail_null();

	return ret < 0 ? ret : 0;
}

static void choose_by_source(struct entry_list *list, const char *source)
{
	struct listed_entry *item;

	for_each_item(item, list)
		if (!source || !strcmp(item->entry.source, source))
			choose(list, item);
}

int gmm_shared_remove(const char *path, const struct gmm_shared_opts *opts, gmm_shared_fn fn,
		      void *arg)
{
	char source[PATH_MAX];
	int ret = path ? shared_find_source(path, source) : -ENOENT;

	if (ret && path && url_is_url(path))
		path = gmm_redact(path, source, sizeof(source));
	if (ret != -ENOMEM)
		ret = scan_entries(opts, choose_by_source, ret ? path : source, fn, arg);
	if (!ret && path)
		return fail(-ENOENT, "%s: the shared cache has no entry for it", url_shown(path));
	return ret < 0 ? ret : 0;
}

static void choose_surplus(struct entry_list *list, const char *source)
{
	struct listed_entry *item;

	for_each_item(item, list)
		if (item->entry.stale)
			choose(list, item);
	choose_down_to(list, shared_budget(list->dir));
}

int gmm_shared_prune(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg)
{
	int ret = scan_entries(opts, choose_surplus, NULL, fn, arg);

	return ret < 0 ? ret : 0;
}
