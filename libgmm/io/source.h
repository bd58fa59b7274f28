/* SPDX-License-Identifier: MIT */
/*
 * A source is where the bytes of one checkpoint file come from. Any number of threads may read
 * it at once. Its error messages do not name it: the caller adds that.
 *
 * struct source_ops is implemented for local and in-memory files, URLs, stores and distributed
 * checkpoints.
 */
#ifndef IO_SOURCE_H
#define IO_SOURCE_H

#include <pthread.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "core/util.h"

/* Enough for direct I/O on any device with blocks of up to a page. */
#define DIRECT_ALIGN (4 * KIB)

/* What one connection carries in a round trip: the longest gap that any load reads through. */
#define REMOTE_GAP MIB

enum residency {
	RESIDENCY_WARM, /* in the page cache or other memory */
	RESIDENCY_COLD,
	RESIDENCY_UNKNOWN,
	RESIDENCY_REMOTE, /* each read is a request, and takes a round trip */
};

enum cache_fit {
	FIT_UNKNOWN,
	FIT_YES,
	FIT_NO,
};

/* A source and the siblings that it has opened: the files of one checkpoint. */
struct source_set {
	_Atomic uint64_t size;
	_Atomic enum cache_fit fit; /* whether they fit in the page cache, once a load has asked */
	atomic_uint refs;
};

struct source;

struct source_ops {
	/* Reads every byte or fails. Modifies @iov. */
	int (*readv)(struct source *s, struct iovec *iov, int count, uint64_t offset);
	/* Set if @readv verifies checksums that the entries do not have: the same without that. */
	int (*readv_unverified)(struct source *s, struct iovec *iov, int count, uint64_t offset);
	/* Returns -EBADMSG if the contents may have changed since it was opened. */
	int (*check_unchanged)(struct source *s);
	/* Opens the shard @name of the index @s. */
	int (*open_sibling)(struct source *s, const char *name, struct source **out);
	void (*close)(struct source *s);
	/* Tells the residency of a range, judging by one of its bytes. */
	enum residency (*probe)(struct source *s, uint64_t offset, uint64_t size);
	/*
	 * Returns a descriptor for direct I/O, or -1 if that is refused. put_direct() releases it,
	 * and is told if a read was refused. Both are needed unless @probe always finds data warm,
	 * and put_direct() only if get_direct() can succeed.
	 */
	int (*get_direct)(struct source *s);
	void (*put_direct)(struct source *s, bool refused);
	/*
	 * Set by all but local files and memory: a digest that changes whenever the contents do.
	 * A source that cannot tell returns source_unknown_version().
	 */
	uint64_t (*version)(struct source *s);
	/* Optional. Announces a large read of cold data; may read a few MiB around it. */
	void (*prefetch)(struct source *s, uint64_t offset, size_t size);
	/* Optional. Maps a range copy-on-write, for munmap(). @offset is aligned to a page. */
	int (*map)(struct source *s, uint64_t offset, size_t size, void **out);
	/* Set if the source is in memory, which can then be verified without a copy. */
	const char *(*address)(struct source *s, uint64_t offset);
};

struct source {
	const struct source_ops *ops;
	const char *name;
	uint64_t size;
	size_t request_size; /* of one read of cold data; at least 1 MiB */
	unsigned int queue_depth; /* the most such reads that are worth keeping in flight */
	bool sequential; /* it streams, and a read that is out of order starts a new stream */
	struct source_set *set; /* may be NULL */
	atomic_uint extra_refs;
};

static inline int source_read(struct source *s, void *buf, size_t size, uint64_t offset)
{
	return s->ops->readv(s, &(struct iovec){ buf, size }, 1, offset);
}

/* Unless @verify, skips any checksums that the source would verify itself. */
static inline int source_readv(struct source *s, struct iovec *iov, int count, uint64_t offset,
			       bool verify)
{
	if (!verify && s->ops->readv_unverified)
		return s->ops->readv_unverified(s, iov, count, offset);
	return s->ops->readv(s, iov, count, offset);
}

/* Keeps @s open until one more source_close(). */
static inline struct source *source_get(struct source *s)
{
	s->extra_refs++;
	return s;
}

static inline void source_close(struct source *s)
{
	if (s && !s->extra_refs--)
		s->ops->close(s);
}

/* The caller keeps @bytes unchanged until it closes the source, which has no siblings. */
int source_memory_open(const char *name, const void *bytes, size_t size, struct source **out);

/* Opens an https://, http:// or s3:// URL. The source's name has none of its credentials. */
int source_url_open(const char *url, struct source **out);

struct gmm_store;

int source_store_open(const struct gmm_store *store, const char *path, struct source **out);

/* The load that a thread reads for. A source that waits calls @poll, and stops if that fails. */
struct source_load {
	int (*poll)(void *arg);
	void *arg;
};

/* For this thread. @load is NULL once it has ended. */
void source_set_load(const struct source_load *load);
bool source_is_loading(void);
/* Returns 0, or -ECANCELED if this thread's load has stopped. */
int source_poll(void);

/* Differs at each call, and so does any digest that is made from it. */
uint64_t source_unknown_version(void);
enum residency source_remote_probe(struct source *s, uint64_t offset, uint64_t size);
int source_remote_get_direct(struct source *s);

static inline bool source_is_remote(struct source *s, uint64_t offset)
{
	return s->ops->version && s->ops->probe(s, offset, 1) == RESIDENCY_REMOTE;
}

struct file_source {
	struct source base;
	int fd;
	struct stat stat; /* when it was opened */
	bool in_memory; /* on tmpfs */

	pthread_mutex_t direct_lock; /* protects the rest */
	int direct_fd; /* open while it has users */
	unsigned int direct_users;
	bool no_direct; /* its file system has refused direct I/O */
};

/* Opens @path as openat() does. Returns -EINVAL unless it is a regular file. */
int source_file_open(int dir_fd, const char *path, struct source **out);
/* Makes a source that borrows @name and @fd, and must not be closed. */
void source_file_init(struct file_source *file, const char *name, int fd, const struct stat *st);
enum residency source_file_probe(struct source *s, uint64_t offset, uint64_t size);
int source_file_get_direct(struct source *s);
void source_file_put_direct(struct source *s, bool refused);
/* Reads at least @need bytes from a descriptor for direct I/O, or returns false. Modifies @iov. */
bool source_read_direct(int fd, struct iovec *iov, int count, uint64_t offset, size_t need);

bool source_is_file(const struct source *s);
/* Aborts if @s is another kind of source. */
struct file_source *source_as_file(struct source *s);

#endif /* IO_SOURCE_H */
