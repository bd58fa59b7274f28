// SPDX-License-Identifier: MIT
/* Attaches an entry of the shared cache, or falls back on an ordinary load. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>

#include "core/opts.h"
#include "io/url.h"
#include "load/request.h"
#include "pool/arena.h"
#include "shared/shared.h"
#include "tensor/owned_list.h"

#define ENTRY_LOCK_TIMEOUT_MS 100

struct attachment {
	struct owned_list owned;
	enum gmm_shared_outcome outcome;

	struct shared_file entry;
	const char **names;
	gmm_id id;
	const struct holder *holder; /* of a device entry, while @id lives */

	/* If the cache was bypassed: */
	struct gmm_list *loaded;
	char *reason;
};

/* Only the server knows whether an entry is current, so even a hit opens the checkpoint. */
static int open_remote(struct shared_request *r, const char *url)
{
	int ret = gmm_checkpoint_open(url, &r->remote);
	uint64_t version;

	r->final = ret;
	if (ret)
		return ret;
	snprintf(r->source, sizeof(r->source), "%s", r->remote->path);
	return shared_version(r->remote, &version);
}

static int name_entry(struct shared_request *r, const char *path)
{
	int ret = url_is_url(path) ? open_remote(r, path) : shared_find_source(path, r->source);
	uint64_t key[4] = { 0, r->opts.dtype, r->opts.flags & GMM_LOAD_SATURATE };

	if (ret)
		return ret;
	/* The casts of libgmm 1.0 can have overflowed, so its entries have other names. */
	key[1] <<= 32;
	key[0] = checksum(r->source, strlen(r->source));
	if (r->on_device)
		key[1] ^= checksum(r->gmm->device->uuid, DEVICE_NAME_SIZE);
	memcpy(&key[3], TABLE_MAGIC, sizeof(key[3]));
	key[0] = checksum(key, sizeof(key));
	snprintf(r->entry_name, SHARED_NAME_MAX, "%016" PRIx64 ENTRY_ENDING, key[0]);
	snprintf(r->tmp_name, SHARED_NAME_MAX, "%016" PRIx64 TMP_ENDING, key[0]);
	return 0;
}

static bool is_current(const struct shared_table *table, const struct shared_request *r)
{
	struct gmm_checkpoint *local;
	bool current;

	if (!(table->flags & TABLE_VERSIONED))
		return shared_table_contents_match(table, r->gmm->workers);
	if (r->remote)
		return shared_table_version_matches(table, r->remote);
	if (gmm_checkpoint_open(r->source, &local))
		return false;
	current = shared_table_version_matches(table, local);
	gmm_checkpoint_close(local);
	return current;
}

/* An entry that was not verified serves only callers who turned verification off too. */
static bool serves(const struct shared_table *table, const struct shared_request *r)
{
	return !strcmp(shared_table_source(table), r->source) && table->dtype == r->opts.dtype &&
	       !(table->flags & TABLE_ON_DEVICE) == !r->on_device &&
	       !((table->flags ^ r->opts.flags) & GMM_LOAD_SATURATE) &&
	       !(table->flags & ~r->opts.flags & GMM_LOAD_NO_VERIFY) &&
	       shared_table_is_fresh(table) && is_current(table, r);
}

/* Returns 1 for a hit, 0 for a miss, or a negative errno. */
static int look_up(struct shared_request *r, struct shared_file *entry)
{
	int ret = -ENOENT;

	if (!shared_file_open(entry, &r->dir, r->entry_name) && !shared_table_read(entry) &&
	    serves(entry->table, r)) {
		/* The lock only delays eviction, so the entry is as good without it. */
		backoff_flock(&(struct backoff){ ENTRY_LOCK_TIMEOUT_MS }, entry->fd, LOCK_SH);
		ret = r->on_device ? shared_device_import(r, entry) : 0;
	}
	if (ret)
		shared_file_close(entry);
	return ret == -ENOENT || ret == -EBADMSG ? 0 : ret ?: 1;
}

/* The lookup after a claim finds an entry that was finished just before the claim. */
static int find_or_build(struct shared_request *r, struct attachment *a)
{
	int ret = 0;

	while (!ret && !(ret = look_up(r, &a->entry))) {
		if (r->tmp.fd >= 0) {
			a->outcome = GMM_SHARED_ADDED;
			return shared_complete(r, &a->entry);
		}
		ret = shared_claim(r);
	}
	return ret < 0 ? ret : 0;
}

static void mark_used(const struct shared_file *entry)
{
	int64_t now = shared_wall_clock();

	futimens(entry->fd, (struct timespec[]){ { now / NSEC_PER_SEC, now % NSEC_PER_SEC },
						 { .tv_nsec = UTIME_OMIT } });
}

static int adopt(struct shared_request *r, struct attachment *a)
{
	struct shared_file *entry = &a->entry;
	uint64_t size = entry->table->data_size;
	int ret = a->outcome == GMM_SHARED_HIT ? shared_progress(r, size, size) : 0;

	if (ret)
		return ret;
	if (!entry->map) {
		void *map = mmap(NULL, entry->stat.st_size, PROT_READ, MAP_SHARED, entry->fd, 0);

		if (map == MAP_FAILED)
			return fail_errno("map the entry");
		entry->map = map;
	}
	return gmm_adopt(r->gmm, entry->map + entry->table->data_start, size,
			 GMM_OPTS(gmm_adopt_opts, .label = "shared cache", .origin = r->source,
				  .flags = GMM_ADOPT_READONLY),
			 &a->id);
}

/* To the pipeline the entry is a file with one tensor, so all workers feed the device. */
static int upload(struct shared_request *r, struct attachment *a)
{
	const struct shared_table *table = a->entry.table;
	struct file_source file;
	struct shard shard = { &file.base };
	struct entry data = { "", .dtype = GMM_U8, .offset = table->data_start,
			      .size = table->data_size, .shard = &shard };
	struct read_target target = { &data, slice_whole(&data), .dtype = GMM_U8,
				      .on_gpu = r->gmm->device->is_gpu };
	struct gmm_load_opts opts = r->opts;
	bool wrote;
	int ret = gmm_alloc(r->gmm, table->data_size,
			    GMM_OPTS(gmm_alloc_opts, .label = "copy of the shared cache",
				     .origin = r->source, .place = GMM_DEVICE, .arena = opts.arena),
			    &a->id);

	source_file_init(&file, r->dir.path, a->entry.fd, &a->entry.stat);
	opts.flags = GMM_LOAD_BUFFERED;
	if (a->outcome == GMM_SHARED_ADDED)
		opts.progress = NULL; /* the build has already reported completion */
	if (!ret)
		ret = gmm_address(r->gmm, a->id, (void **)&target.dst);
	if (!ret)
		ret = arena_begin_use(opts.arena);
	if (!ret) {
		ret = load_read_targets(r->gmm, &target, 1, &opts, &wrote);
		arena_end_use(opts.arena);
	}
	shared_file_detach(&a->entry);
	return ret;
}

static int use_device_entry(struct shared_request *r, struct attachment *a)
{
	const uint64_t size = a->entry.table->data_size;
	int ret = a->outcome == GMM_SHARED_HIT ? shared_progress(r, size, size) : 0;

	shared_file_detach(&a->entry);
	return ret ?: shared_device_publish(r, &a->id, &a->holder);
}

static int make_list(struct attachment *a)
{
	struct shared_table *table = a->entry.table;

	a->names = new_array(table->nr_tensors, sizeof(*a->names));
	if (!a->names)
		return no_memory();
	shared_table_names(table, a->names);
	for (size_t i = 0; i < table->nr_tensors; i++)
		table->tensors[i].id = a->id;
	a->owned.list = (struct gmm_list){ table->nr_tensors, table->tensors, a->names };
	return 0;
}

static int attach(struct shared_request *r, const char *path, struct attachment *a)
{
	const struct device *device = r->gmm->device;
	int ret = name_entry(r, path);

	if (!ret && r->on_device && !(device->physical_flags & PHYSICAL_EXPORTABLE))
		ret = fail(-EOPNOTSUPP, "%s cannot share its memory with other processes",
			   device->name);
	if (!ret)
		ret = shared_open(&r->dir, true);
	if (!ret)
		ret = find_or_build(r, a);
	shared_abandon(r);
	shared_close(&r->dir);
	if (ret)
		return ret;

	mark_used(&a->entry);
	r->final = true;
	if (r->on_device)
		ret = use_device_entry(r, a);
	else
		ret = r->opts.place == GMM_HOST ? adopt(r, a) : upload(r, a);
	if (!ret)
		ret = make_list(a);
	return ret ? fail_in(ret, "%s", url_shown(path)) : 0;
}

static int bypass(const struct shared_request *r, const char *path, struct attachment *a)
{
	int ret;

	a->outcome = GMM_SHARED_BYPASSED;
	a->reason = strdup(gmm_last_error());
	ret = a->reason ? gmm_load(r->gmm, path, &r->opts, &a->loaded) : no_memory();
	if (!ret)
		a->owned.list = *a->loaded;
	return ret;
}

/* Returns false, and the memory must stay mapped, if the work on it cannot be waited for. */
static bool attachment_free_storage(struct owned_list *owned)
{
	struct attachment *a = container_of(owned, struct attachment, owned);

	if (a->id && gmm_free(owned->gmm, a->id) == -EBUSY)
		return false;
	a->id = 0;
	return true;
}

/* Even gmm_close() must end the adoption before the entry is unmapped. */
static void attachment_destroy(struct owned_list *owned)
{
	struct attachment *a = container_of(owned, struct attachment, owned);

	if (!attachment_free_storage(owned))
		a->entry.map = NULL;
	gmm_list_release(a->loaded);
	shared_file_close(&a->entry);
	free(a->names);
	free(a->reason);
	free(a);
}

static const struct owned_list_ops attachment_ops = { attachment_free_storage, attachment_destroy };

/* A hit opens no checkpoint, so the options are checked against an empty one. */
static int read_request(struct shared_request *r, const struct gmm_load_opts *load,
			const struct gmm_shared_opts *opts)
{
	int ret = load_begin(r->gmm, &(struct gmm_checkpoint){}, load, &r->opts);

	if (ret)
		return ret;
	if (r->opts.parts)
		return fail(-EINVAL,
			    "the shared cache holds whole checkpoints, and takes no parts");
	/* Host storage maps the entry in any case. */
	r->opts.flags &= ~GMM_LOAD_MAP;
	r->opts.size = sizeof(r->opts);
	if (!r->opts.dtype)
		r->opts.flags &= ~GMM_LOAD_SATURATE;
	ret = shared_configure(&r->dir, opts);
	r->on_device = !ret && (r->dir.flags & GMM_SHARED_DEVICE);
	if (!r->on_device)
		return ret;
	r->opts.place = GMM_DEVICE;
	return r->opts.arena ? fail(-EINVAL, "a device entry cannot be in an arena") : 0;
}

int gmm_shared_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *load,
		    const struct gmm_shared_opts *opts, struct gmm_list **out)
{
	struct shared_request r = { gmm, .tmp = SHARED_FILE_INIT, .total = 1 };
	int ret = path && out ? read_request(&r, load, opts) : fail_null();
	struct attachment *a;

	if (ret)
		return ret;
	a = malloc(sizeof(*a));
	if (!a)
		return no_memory();
	*a = (struct attachment){ .owned = { .gmm = gmm, .ops = &attachment_ops },
				  .outcome = GMM_SHARED_HIT,
				  .entry = SHARED_FILE_INIT };

	ret = attach(&r, path, a);
	shared_device_destroy(r.device);
	gmm_checkpoint_close(r.remote);
	if (ret && ret != -ECANCELED && !r.final && !(r.dir.flags & GMM_SHARED_REQUIRE))
		ret = bypass(&r, path, a);
	if (ret) {
		attachment_destroy(&a->owned);
		return ret;
	}
	counter_add(gmm->counters,
		    a->outcome == GMM_SHARED_HIT ? GMM_COUNTER_SHARED_HITS :
						   GMM_COUNTER_SHARED_MISSES,
		    1);
	*out = owned_list_publish(&a->owned);
	return 0;
}

int gmm_shared_query(const struct gmm_list *list, struct gmm_shared_info *theirs)
{
	struct gmm_shared_info info = {};
	struct holder_list holders = {};
	const struct attachment *a;
	int ret;

	if (!list)
		return fail_null();
	a = container_of(list, struct attachment, owned.list);
	if (a->owned.ops != &attachment_ops)
		return fail(-EINVAL, "the list is not from gmm_shared_load()");
	ret = a->holder ?
		      gmm_check(a->owned.gmm, a->id) ?: shared_holder_peers(a->holder, &holders) :
		      0;
	free(holders.pids.at);
	if (ret)
		return ret;
	info.holders = holders.pids.count;
	info.has_builder = holders.has_builder;
	info.reason = a->reason;
	info.bytes = a->holder ? a->entry.table->data_size : (uint64_t)a->entry.stat.st_size;
	info.outcome = a->outcome;
	info.fd = a->entry.fd;
	info.offset = info.fd < 0 ? 0 : a->entry.table->data_start;
	return info_write(theirs, &info);
}
