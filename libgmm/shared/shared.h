/* SPDX-License-Identifier: MIT */
/*
 * The shared cache is a private folder with one file for each entry: a *table*,
 * and then the tensors' data. KEY.draft is being written, and a rename makes it
 * KEY.entry, whose bytes never change again. Eviction is unlink(), which leaves
 * mappings alone. An entry's atime says when it was last attached.
 *
 * Processes agree through flock(), which the kernel undoes for those that die:
 *
 *	the folder, exclusive	names are being counted or changed; a hit does without
 *	a draft, exclusive	its maker is alive
 *	an entry, shared	it is attached
 *
 * Any holder may be stopped, so every wait for a lock has a time limit.
 */
#ifndef SHARED_ATTACH_H
#define SHARED_ATTACH_H

#include <dirent.h>
#include <limits.h>

#include "io/backoff.h"
#include "checkpoint/checkpoint.h"
#include "load/pipeline.h"

#define KEY_DIGITS 16
#define ENTRY_ENDING ".entry"
#define DRAFT_ENDING ".draft"
#define SHARED_NAME_MAX (KEY_DIGITS + sizeof(ENTRY_ENDING))

#define NSEC_PER_SEC 1000000000LL

static inline int64_t nanoseconds(struct timespec time)
{
	return (uint64_t)time.tv_sec * NSEC_PER_SEC + time.tv_nsec;
}

/* shared_source.c: the files that an entry is made from */

/* What changes when a file is written or replaced. */
struct stamp {
	uint64_t device, inode, size;
	int64_t modified, changed;
};

struct stamp stamp_of(const struct stat *st);
bool stamp_holds(const struct stamp *stamp, const char *path);
int64_t wall_clock(void);

/* The absolute path of the file or index that @path stands for. */
int source_find(const char *path, char source[PATH_MAX]);
/* Opens it such that any later change will show in @stamp, or in that of a shard. */
int source_open(const char *source, struct backoff *backoff, struct stamp *stamp,
		struct gmm_checkpoint **out);

/* shared_content.c */

struct workers;

/* Returns whether every later store through a mapping will show in the stamps too. */
bool source_write_protect(const struct gmm_checkpoint *checkpoint);
/* Mixes the checksum of a file of @size bytes into *@sum. */
int source_sum(struct workers *workers, const char *path, uint64_t size, uint64_t *sum);

/* shared_table.c */

/* Its last byte is the version of this layout. */
#define TABLE_MAGIC "gmm.shm1"

/* How stores through a mapping are noticed. An entry with neither flag is stale. */
#define TABLE_WRITE_PROTECTED (1U << 30)
#define TABLE_SUMMED (1U << 31)

struct table {
	char magic[8];
	uint64_t sum; /* of the rest */
	uint64_t size;
	uint64_t data_start, data_size;
	uint64_t nr_tensors, nr_files;
	uint32_t dtype;
	uint32_t
		flags; /* TABLE_*; GMM_LOAD_SATURATE; GMM_LOAD_NO_VERIFY if checksums were ignored */
	struct gmm_tensor tensors[]; /* with offsets from @data_start */
	/*
	 * Then the files' stamps and paths, the source's first, the tensors' names, and 8 bytes
	 * for the checksum of the files.
	 */
};

/* An open entry or draft. Its table is a copy in the process's own memory. */
struct shared_file {
	int fd;
	struct stat stat;
	char *map; /* all of it, or NULL */
	struct table *table;
	void *allocation; /* of the table */
};

#define SHARED_FILE_INIT ((struct shared_file){ .fd = -1 })

/* Lays a checkpoint out. Each of its tensors with data gets a target, by index, without @dst. */
int table_make(struct shared_file *file, const struct gmm_checkpoint *checkpoint,
	       const struct stamp *stamp, const struct gmm_load_opts *opts, struct target *targets);
/* Finishes the table. It comes before the data is read. */
int table_seal(struct table *table, const struct gmm_checkpoint *checkpoint,
	       struct workers *workers);
/* -EBADMSG unless it is whole and of this version. */
int table_read(struct shared_file *file);
const char *table_source(const struct table *table);
void table_names(const struct table *table, const char **names);
/* By the stamps alone. */
bool table_is_fresh(const struct table *table);
/* Reads the files, if their stamps cannot tell. */
bool table_contents_match(const struct table *table, struct workers *workers);

/* shared_folder.c */

struct shared_folder {
	char path[PATH_MAX];
	uint64_t budget; /* 0 for the default, which is slow to find */
	uint32_t flags;
	int fd;
};

int shared_configure(struct shared_folder *folder, const struct gmm_shared_opts *opts);
int shared_open(struct shared_folder *folder, bool create);
void shared_close(struct shared_folder *folder);
/* Fails as backoff_flock() does. */
int shared_lock(const struct shared_folder *folder, struct backoff *backoff);
void shared_unlock(const struct shared_folder *folder);

int shared_file_open(struct shared_file *file, const struct shared_folder *folder,
		     const char *name);
/* Lets go of all but the table. */
void shared_file_detach(struct shared_file *file);
void shared_file_close(struct shared_file *file);

/* shared_evict.c */

/* For scandir(): is it an entry or a draft? */
int shared_is_ours(const struct dirent *file);
uint64_t shared_budget(const struct shared_folder *folder);
/* Under the folder's lock. Evicts nothing unless that makes room for @bytes, as entry @name. */
int shared_make_room(const struct shared_folder *folder, const char *name, uint64_t bytes);

/* shared_draft.c */

/* One call of gmm_shared_load(). */
struct shared_request {
	struct gmm *gmm;
	struct gmm_load_opts opts;
	struct shared_folder folder;
	char source[PATH_MAX];
	char entry_name[SHARED_NAME_MAX], draft_name[SHARED_NAME_MAX];
	struct shared_file draft;
	uint64_t done, total; /* what the callback hears during a wait */
	bool final; /* an ordinary load would meet the same failure */
};

/* Gives @r the draft; or waits for another maker, and returns 0 without one. */
int shared_claim(struct shared_request *r);
/* Makes the draft an entry, which is then attached as @entry. */
int shared_complete(struct shared_request *r, struct shared_file *entry);
/* Does nothing if @r has none. */
void shared_abandon(struct shared_request *r);

/* Tells the caller's callback, if there is one. */
int shared_progress(struct shared_request *r, uint64_t done, uint64_t total);

#endif /* SHARED_ATTACH_H */
