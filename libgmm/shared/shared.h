/* SPDX-License-Identifier: MIT */
/*
 * The shared cache is a private directory with one file for each entry: a table, and then the
 * tensors' data. KEY.draft is an entry under construction. A rename makes it KEY.entry, whose bytes
 * never change again. Eviction is unlink(), which leaves mappings intact. An entry's atime says
 * when it was last attached.
 *
 * Processes coordinate through flock(), which the kernel releases when one dies:
 *
 *	the directory, exclusive	names are being counted or changed; a hit needs no lock
 *	a .draft file, exclusive	its builder is alive
 *	an entry, shared		it is attached
 *
 * Any holder may be stopped, so every wait for a lock has a timeout.
 *
 * The file of a *device entry* has the table, and the GPU's UUID in place of the data. The data is
 * one allocation on that GPU, which lives as long as some process has it mapped. Each of those
 * *holders* listens on a socket in the directory, and passes a descriptor of the memory to whoever
 * connects. An entry without a holder is dead, and whoever notices removes its file.
 *
 * Releases that share a directory must agree on the names, the locks and the atime. Each counts all
 * entries against its budget, and evicts those that it cannot read first.
 *
 * A device entry has no daemon, since a daemon's death would take the weights with it.
 */
#ifndef SHARED_SHARED_H
#define SHARED_SHARED_H

#include <dirent.h>
#include <limits.h>

#include "io/backoff.h"
#include "checkpoint/checkpoint.h"
#include "load/pipeline.h"

#define KEY_DIGITS 16
#define ENTRY_ENDING ".entry"
#define TMP_ENDING ".draft"
#define SHARED_NAME_MAX (KEY_DIGITS + sizeof(ENTRY_ENDING))

#define NSEC_PER_SEC 1000000000LL

static inline int64_t nanoseconds(struct timespec time)
{
	return (uint64_t)time.tv_sec * NSEC_PER_SEC + time.tv_nsec;
}

/* freshness.c: the files that an entry is built from */

/* What changes when a file is written or replaced. */
struct file_identity {
	uint64_t device, inode, size;
	int64_t modified, changed;
};

struct file_identity shared_identity(const struct stat *st);
/* Returns zeroes, which match anything, unless it is a local file. */
struct file_identity shared_source_identity(struct source *source);
bool shared_identity_matches(const struct file_identity *identity, const char *path);
int64_t shared_wall_clock(void);

/* Finds the absolute path or the URL of the file or index that @path stands for. */
int shared_find_source(const char *path, char source[PATH_MAX]);
/* Opens @source so that any later change will show in @identity, or in the identity of a shard. */
int shared_open_source(const char *source, struct backoff *backoff, struct file_identity *identity,
		       struct gmm_checkpoint **out);

/* versions.c: checkpoints whose sources are not local files */

bool shared_is_versioned(const struct gmm_checkpoint *checkpoint);
/* Makes one digest of their versions. Returns -EOPNOTSUPP if a source cannot tell its own. */
int shared_version(const struct gmm_checkpoint *checkpoint, uint64_t *out);

/* mapped_writes.c */

struct workers;

/* Returns whether every later store through a mapping will change the files' identities. */
bool shared_write_protect(const struct gmm_checkpoint *checkpoint);
/* Mixes the checksum of a file of @size bytes into *@sum. */
int shared_sum_file(struct workers *workers, const char *path, uint64_t size, uint64_t *sum);

/* entry_table.c */

/* Its last byte is the version of this layout. */
#define TABLE_MAGIC "gmm.shm1"

/* How stores through a mapping are detected. An entry with none of these is stale. */
#define TABLE_VERSIONED (1U << 28)
#define TABLE_WRITE_PROTECTED (1U << 30)
#define TABLE_SUMMED (1U << 31)
#define TABLE_ON_DEVICE (1U << 29)

struct shared_table {
	char magic[8];
	uint64_t sum; /* of the rest */
	uint64_t size;
	uint64_t data_start, data_size;
	uint64_t nr_tensors, nr_files;
	uint32_t dtype;
	/* TABLE_*; GMM_LOAD_SATURATE; and GMM_LOAD_NO_VERIFY if checksums were ignored. */
	uint32_t flags;
	struct gmm_tensor tensors[]; /* with offsets from @data_start */
	/*
	 * Followed by the files' identities and paths (the source's first), the tensors' names, and
	 * 8 bytes for the checksum of the files or their version. A source that is no local file
	 * has an identity of zeroes.
	 */
};

/* An open entry, finished or not. Its table is a copy in the process's own memory. */
struct shared_file {
	int fd;
	struct stat stat;
	char *map; /* of the whole file, or NULL */
	struct shared_table *table;
	void *allocation; /* of the table */
};

#define SHARED_FILE_INIT ((struct shared_file){ .fd = -1 })

/* Lays out a checkpoint. Each tensor with data gets a target, by its index, without @dst. */
int shared_table_create(struct shared_file *file, const struct gmm_checkpoint *checkpoint,
			const struct file_identity *identity, const struct gmm_load_opts *opts,
			struct read_target *targets);
/* Finishes the table. Call it before reading the checkpoint's data. */
int shared_table_seal(struct shared_table *table, const struct gmm_checkpoint *checkpoint,
		      struct workers *workers);
/* Returns -EBADMSG unless the table is complete and of this version. */
int shared_table_read(struct shared_file *file);
/* Reads only the table's head and source, checking each field that it uses. */
int shared_table_peek(const struct shared_file *file, struct shared_table *head,
		      char source[PATH_MAX]);
const char *shared_table_source(const struct shared_table *table);
void shared_table_names(const struct shared_table *table, const char **names);
/* Compares only the files' identities. */
bool shared_table_is_fresh(const struct shared_table *table);
/* @checkpoint is what the source of a versioned table is now. */
bool shared_table_version_matches(const struct shared_table *table,
				  const struct gmm_checkpoint *checkpoint);
/* Reads the files, if their identities cannot show a store through a mapping. */
bool shared_table_contents_match(const struct shared_table *table, struct workers *workers);

/* dir.c */

struct shared_dir {
	char path[PATH_MAX];
	uint64_t budget; /* 0 for the default, which is slow to find */
	uint32_t flags;
	int fd;
};

int shared_configure(struct shared_dir *dir, const struct gmm_shared_opts *opts);
int shared_open(struct shared_dir *dir, bool create);
void shared_close(struct shared_dir *dir);
/* Fails as backoff_flock() does. */
int shared_lock(const struct shared_dir *dir, struct backoff *backoff);
void shared_unlock(const struct shared_dir *dir);

int shared_file_open(struct shared_file *file, const struct shared_dir *dir, const char *name);
/* Releases everything but the table. */
void shared_file_detach(struct shared_file *file);
void shared_file_close(struct shared_file *file);

/* evict.c */

/* A filter for scandir() that takes entries, finished or not. */
int shared_is_ours(const struct dirent *file);
uint64_t shared_budget(const struct shared_dir *dir);
/*
 * Makes room for @bytes as the entry @name, or evicts nothing. Caller holds the directory's lock.
 */
int shared_make_room(const struct shared_dir *dir, const char *name, uint64_t bytes);

/* holder.c */

struct holder;

struct holder_list {
	VEC(uint32_t)
	pids; /* 0 for one that is in another PID namespace, or has long been stopped */
	bool has_builder;
};

/* Serves @memory_fd until shared_holder_stop(). Takes ownership of it, also on failure. */
int shared_holder_start(const struct shared_dir *dir, const char *entry_name,
			const struct shared_file *entry, int memory_fd, bool builder,
			struct holder **out);
/* Also removes the entry's file if it was the last. */
void shared_holder_stop(struct holder *holder);
/* Lists the holders of the entry with this inode. The caller frees the pids, also on failure. */
int shared_holders_find(int dir_fd, uint64_t inode, struct holder_list *list);
int shared_holder_peers(const struct holder *holder, struct holder_list *list);
/*
 * Passes each holder's descriptor to @take until that returns 0, and so takes ownership of it.
 * Returns -ENOENT if it never does, or -ECANCELED from @backoff.
 */
int shared_holders_ask(int dir_fd, uint64_t inode, struct backoff *backoff,
		       int (*take)(void *arg, int fd), void *arg);

/* device_entry.c */

struct device_entry;
struct shared_request;

#define DEVICE_NAME_SIZE sizeof((struct device){}.uuid)

/* Each of these two sets @r->device. The first allocates writable memory for @r->tmp. */
int shared_device_create(struct shared_request *r, char **data);
int shared_device_import(struct shared_request *r, const struct shared_file *entry);
/* Makes what the builder has written read-only, and starts to hold it. */
int shared_device_seal(struct shared_request *r);
/* Makes a storage that takes ownership of @r->device, and returns its holder too. */
int shared_device_publish(struct shared_request *r, gmm_id *id, const struct holder **holder);
void shared_device_destroy(struct device_entry *entry);
/* Reads the GPU's UUID from a device entry's file. */
int shared_device_name(const struct shared_file *file, const struct shared_table *head,
		       char name[DEVICE_NAME_SIZE]);

/* build.c */

/* One call of gmm_shared_load(). */
struct shared_request {
	struct gmm *gmm;
	struct gmm_load_opts opts;
	struct shared_dir dir;
	char source[PATH_MAX]; /* without any credentials */
	struct gmm_checkpoint *remote; /* open if that is a URL */
	char entry_name[SHARED_NAME_MAX], tmp_name[SHARED_NAME_MAX];
	struct shared_file tmp;
	bool on_device;
	struct device_entry *device;
	uint64_t done, total; /* what the progress callback receives during a wait */
	bool final; /* an ordinary load would meet the same failure */
};

/* Makes @r the builder; or waits for another builder, and returns 0 with no @r->tmp. */
int shared_claim(struct shared_request *r);
/* Builds and publishes the entry, and returns it open in @entry. */
int shared_complete(struct shared_request *r, struct shared_file *entry);
/* Removes the unfinished entry, if @r has one. */
void shared_abandon(struct shared_request *r);

/* A gmm_progress_fn that calls the callback of @request's caller, if there is one. */
int shared_progress(void *request, uint64_t done, uint64_t total);

#endif /* SHARED_SHARED_H */
