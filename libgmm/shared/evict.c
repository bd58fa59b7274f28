// SPDX-License-Identifier: MIT
/* Takes stock of the shared cache's folder, and decides what goes. */
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "core/limits.h"
#include "core/opts.h"
#include "shared/attach.h"

#define SURVEY_LOCK_TIMEOUT_MS 2000

struct stock_item {
	char name[SHARED_NAME_MAX];
	struct gmm_shared_entry entry; /* which owns its source */
	int64_t used;
	bool chosen;
};

struct stock {
	const struct shared_folder *folder;
	VEC(struct stock_item) items; /* in the order of eviction */
	uint64_t bytes; /* of the drafts, and of the entries that are not chosen */
	bool unlocked; /* a draft that looks dead may be one that is just being claimed */
};

/* The folder may be one that has other files too. */
static bool is_named(const char *name, const char *suffix)
{
	return strspn(name, "0123456789abcdef") == KEY_DIGITS && !strcmp(name + KEY_DIGITS, suffix);
}

static bool can_lock(const struct shared_file *file, int how)
{
	return !flock(file->fd, how | LOCK_NB) && !flock(file->fd, LOCK_UN);
}

static int add_entry(struct stock *stock, const char *name, struct shared_file *file)
{
	int ret = vec_reserve(&stock->items, stock->items.count + 1);
	const struct table *table;
	struct stock_item *item;

	if (!ret)
		ret = table_read(file);
	if (ret && ret != -EBADMSG)
		return ret;
	table = ret ? NULL : file->table;

	item = &stock->items.at[stock->items.count++];
	memcpy(item->name, name, sizeof(item->name));
	item->used = nanoseconds(file->stat.st_atim);
	item->entry = (struct gmm_shared_entry){
		.size = sizeof(item->entry),
		.source = strdup(table ? table_source(table) : name),
		.bytes = file->stat.st_size,
		.tensors = table ? table->nr_tensors : 0,
		.last_used = file->stat.st_atim.tv_sec,
		.dtype = table ? table->dtype : 0,
		.attached = !can_lock(file, LOCK_EX),
		.stale = !table || !table_is_fresh(table),
	};
	stock->bytes += item->entry.bytes;
	return item->entry.source ? 0 : no_memory();
}

static int add_file(struct stock *stock, const char *name)
{
	struct shared_file file;
	int ret = shared_file_open(&file, stock->folder, name);

	if (!ret && is_named(name, ENTRY_ENDING))
		ret = add_entry(stock, name, &file);
	else if (!ret && !stock->unlocked && can_lock(&file, LOCK_SH))
		unlinkat(stock->folder->fd, name, 0); /* its maker has died */
	else if (!ret)
		stock->bytes += file.stat.st_size;
	shared_file_close(&file);
	return ret == -ENOENT ? 0 : ret;
}

/* Evicting an attached entry frees no memory yet, so those come late. */
static int by_eviction(const void *left, const void *right)
{
	const struct stock_item *a = left, *b = right;

	if (a->entry.stale != b->entry.stale)
		return compare(b->entry.stale, a->entry.stale);
	if (a->entry.attached != b->entry.attached)
		return compare(a->entry.attached, b->entry.attached);
	return compare(a->used, b->used);
}

int shared_is_ours(const struct dirent *file)
{
	return is_named(file->d_name, ENTRY_ENDING) || is_named(file->d_name, DRAFT_ENDING);
}

static int take_stock(struct stock *stock)
{
	struct dirent **files;
	int count = scandirat(stock->folder->fd, ".", &files, shared_is_ours, NULL), ret = 0;

	if (count < 0)
		return fail_errno("list the folder");
	for (int i = 0; i < count; i++) {
		if (!ret)
			ret = add_file(stock, files[i]->d_name);
		free(files[i]);
	}
	free(files);
	if (stock->items.count)
		qsort(stock->items.at, stock->items.count, sizeof(*stock->items.at), by_eviction);
	return ret;
}

#define for_each_item(item, stock) \
	for (size_t i_ = 0; i_ < (stock)->items.count && ((item) = &(stock)->items.at[i_]); i_++)

static void stock_release(struct stock *stock)
{
	struct stock_item *item;

	for_each_item(item, stock)
		free((char *)item->entry.source);
	free(stock->items.at);
}

static void choose(struct stock *stock, struct stock_item *item)
{
	if (!item->chosen)
		stock->bytes -= item->entry.bytes;
	item->chosen = true;
}

static void choose_down_to(struct stock *stock, uint64_t bytes)
{
	struct stock_item *item;

	for_each_item(item, stock)
		if (stock->bytes > bytes)
			choose(stock, item);
}

static int evict_chosen(const struct stock *stock)
{
	struct stock_item *item;

	for_each_item(item, stock)
		if (item->chosen && unlinkat(stock->folder->fd, item->name, 0) && errno != ENOENT)
			return fail_errno("evict an entry");
	return 0;
}

uint64_t shared_budget(const struct shared_folder *folder)
{
	return folder->budget ? folder->budget : limit_memory() / 2;
}

static int fit_budget(struct stock *stock, uint64_t bytes)
{
	uint64_t budget = shared_budget(stock->folder);

	if (bytes > budget)
		return fail(-ENOSPC,
			    "the entry needs %" PRIu64 " bytes, and the budget is %" PRIu64
			    "; raise GMM_SHARED_BUDGET",
			    bytes, budget);
	choose_down_to(stock, budget - bytes);
	if (stock->bytes > budget - bytes)
		return fail(-ENOSPC,
			    "other entries that are being made take %" PRIu64
			    " bytes of the budget of %" PRIu64 "; raise GMM_SHARED_BUDGET",
			    stock->bytes, budget);
	return 0;
}

static int fit_file_system(struct stock *stock, uint64_t bytes)
{
	struct statvfs fs;
	uint64_t room;
	struct stock_item *item;

	/* A tmpfs without a limit says that it has no blocks. */
	if (fstatvfs(stock->folder->fd, &fs) || !fs.f_blocks)
		return 0;
	room = (uint64_t)fs.f_bavail * fs.f_frsize;
	for_each_item(item, stock)
		if (item->chosen && !item->entry.attached)
			room += item->entry.bytes;
	for_each_item(item, stock) {
		if (room < bytes && !item->chosen && !item->entry.attached) {
			choose(stock, item);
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

int shared_make_room(const struct shared_folder *folder, const char *name, uint64_t bytes)
{
	struct stock stock = { folder };
	int ret = take_stock(&stock);
	struct stock_item *item;

	for_each_item(item, &stock)
		if (!strcmp(item->name, name))
			choose(&stock, item);
	if (!ret)
		ret = fit_budget(&stock, bytes);
	if (!ret)
		ret = fit_file_system(&stock, bytes);
	if (!ret)
		ret = evict_chosen(&stock);
	stock_release(&stock);
	return ret;
}

typedef void (*chooser_fn)(struct stock *stock, const char *source);

static int survey_locked(struct stock *stock, chooser_fn chooser, const char *source)
{
	int ret = shared_lock(stock->folder, &(struct backoff){ SURVEY_LOCK_TIMEOUT_MS });

	/* Entries can be listed and evicted without the lock, if its holder is stopped. */
	stock->unlocked = ret == -ETIMEDOUT;
	if (!ret || stock->unlocked)
		ret = take_stock(stock);
	if (!ret && chooser) {
		chooser(stock, source);
		ret = evict_chosen(stock);
	}
	shared_unlock(stock->folder);
	return ret ? fail_in(ret, "%s", stock->folder->path) : 0;
}

/*
 * Evicts what @chooser chooses, and tells @fn of that; or, without one, of every entry.
 * Returns how many those are. @fn may block, so it is called under no lock.
 */
static int survey(const struct gmm_shared_opts *opts, chooser_fn chooser, const char *source,
		  gmm_shared_fn fn, void *arg)
{
	struct shared_folder folder;
	struct stock stock = { &folder };
	int ret = shared_configure(&folder, opts);
	struct stock_item *item;

	if (!ret)
		ret = shared_open(&folder, false);
	if (ret == -ENOENT)
		return 0;
	if (!ret)
		ret = survey_locked(&stock, chooser, source);
	shared_close(&folder);

	for_each_item(item, &stock) {
		if (ret < 0 || (chooser && !item->chosen))
			continue;
		if (fn)
			fn(arg, &item->entry);
		ret++;
	}
	stock_release(&stock);
	return ret;
}

int gmm_shared_list(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg)
{
	int ret = fn ? survey(opts, NULL, NULL, fn, arg) : fail_null();

	return ret < 0 ? ret : 0;
}

static void choose_by_source(struct stock *stock, const char *source)
{
	struct stock_item *item;

	for_each_item(item, stock)
		if (!source || !strcmp(item->entry.source, source))
			choose(stock, item);
}

int gmm_shared_remove(const char *path, const struct gmm_shared_opts *opts, gmm_shared_fn fn,
		      void *arg)
{
	char source[PATH_MAX];
	int ret = path ? source_find(path, source) : -ENOENT;

	if (ret != -ENOMEM)
		ret = survey(opts, choose_by_source, ret ? path : source, fn, arg);
	if (!ret && path)
		return fail(-ENOENT, "%s: the shared cache has no entry for it", path);
	return ret < 0 ? ret : 0;
}

static void choose_surplus(struct stock *stock, const char *source)
{
	struct stock_item *item;

	for_each_item(item, stock)
		if (item->entry.stale)
			choose(stock, item);
	choose_down_to(stock, shared_budget(stock->folder));
}

int gmm_shared_prune(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg)
{
	int ret = survey(opts, choose_surplus, NULL, fn, arg);

	return ret < 0 ? ret : 0;
}
