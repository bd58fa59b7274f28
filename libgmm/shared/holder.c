// SPDX-License-Identifier: MIT
/*
 * The holders of device entries. A socket is named INODE.RANDOM.holder, after the entry's file, and
 * the builder's RANDOM is 0. One that refuses a connection has outlived its process.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/fork.h"
#include "shared/shared.h"

#define SOCKET_ENDING ".holder"
#define SOCKET_NAME_MAX (2 * (KEY_DIGITS + 1) + sizeof(SOCKET_ENDING))
/* How long a holder may take to answer, and the directory's lock to be free at a holder's end. */
#define ANSWER_TIMEOUT_MS 2000
#define LOCK_TIMEOUT_MS 100

enum {
	HOLDER_DIR,
	HOLDER_ENTRY, /* has the lock that says that it is attached */
	HOLDER_MEMORY,
	HOLDER_LISTENER,
	HOLDER_FDS,
};

struct holder {
	struct list link;
	int fds[HOLDER_FDS];
	uint64_t inode;
	char entry_name[SHARED_NAME_MAX], socket_name[SOCKET_NAME_MAX];
	void *map; /* of the entry's file, by which gmmstat finds its holders */
	pthread_t thread;
	atomic_bool serving;
};

union descriptor_message {
	struct cmsghdr header;
	char space[CMSG_SPACE(sizeof(int))];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list holders = { &holders, &holders };
static int atfork_error;

DEFINE_FORK_LOCK(lock)

static void close_fds(struct holder *holder)
{
	for (int i = 0; i < HOLDER_FDS; i++)
		if (holder->fds[i] >= 0)
			close(holder->fds[i]);
}

/* A child would keep the memory alive, and its socket would never answer. */
static void fork_child(void)
{
	struct holder *holder;

	list_for_each_entry(holder, &holders, link)
		close_fds(holder);
	list_init(&holders);
	pthread_mutex_unlock(&lock);
}

static void register_fork_handlers(void)
{
	atfork_error = pthread_atfork(fork_prepare, fork_parent, fork_child);
}

/* The directory's own path may be too long for a socket's. */
static struct sockaddr_un address_of(int dir_fd, const char *name)
{
	struct sockaddr_un address = { AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "/proc/thread-self/fd/%d/%.64s",
		 dir_fd, name);
	return address;
}

static struct ucred peer_of(int connection)
{
	struct ucred peer = { .uid = -1 };

	getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) });
	return peer;
}

static void send_descriptor(int connection, int fd)
{
	union descriptor_message control = { { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };

	memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
	sendmsg(connection,
		&(struct msghdr){ .msg_iov = &(struct iovec){ "", 1 },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) },
		MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void *serve(void *arg)
{
	struct holder *holder = arg;

	while (holder->serving) {
		int connection = accept4(holder->fds[HOLDER_LISTENER], NULL, NULL, SOCK_CLOEXEC);

		if (connection < 0) {
			poll(NULL, 0, holder->serving ? 10 : 0);
			continue;
		}
		if (peer_of(connection).uid == geteuid())
			send_descriptor(connection, holder->fds[HOLDER_MEMORY]);
		close(connection);
	}
	return NULL;
}

/* It gets its name once it listens, or another process could take it for dead. */
static int listen_as(struct holder *holder, uint64_t random)
{
	const int dir = holder->fds[HOLDER_DIR], fd = holder->fds[HOLDER_LISTENER];
	char name[SOCKET_NAME_MAX];
	struct sockaddr_un address;
	int ret = 0;

	snprintf(name, sizeof(name), "%016" PRIx64 ".%016" PRIx64 SOCKET_ENDING, holder->inode,
		 random);
	memcpy(holder->socket_name, name, sizeof(name));
	*strrchr(name, '.') = '\0';
	address = address_of(dir, name);
	unlinkat(dir, name, 0);
	if (bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, SOMAXCONN) ||
	    renameat(dir, name, dir, holder->socket_name))
		ret = fail_errno("create a socket in the directory");
	if (ret)
		unlinkat(dir, name, 0);
	return ret;
}

static int open_and_serve(struct holder *holder, const struct shared_file *entry, bool builder)
{
	uint64_t random = 0;
	int ret;

	for (int i = 0; i < HOLDER_FDS; i++)
		if (holder->fds[i] < 0)
			return fail(-EMFILE,
				    "cannot hold the entry: there are too many open files");
	if (!builder && getrandom(&random, sizeof(random), 0) != sizeof(random))
		return fail_errno("name a socket");
	holder->map = mmap(NULL, 1, PROT_READ, MAP_SHARED, entry->fd, 0);
	if (holder->map == MAP_FAILED || madvise(holder->map, 1, MADV_DONTFORK))
		return fail_errno("map the entry");
	ret = listen_as(holder, random);
	holder->serving = !ret;
	if (!ret)
		ret = thread_start(&holder->thread, "gmm-holder", serve, holder);
	if (ret)
		holder->serving = false;
	return ret;
}

int shared_holder_start(const struct shared_dir *dir, const char *entry_name,
			const struct shared_file *entry, int memory_fd, bool builder,
			struct holder **out)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct holder *holder;
	struct stat st;
	int ret;

	pthread_once(&once, register_fork_handlers);
	holder = atfork_error || fstat(entry->fd, &st) ? NULL : calloc(1, sizeof(*holder));
	if (!holder) {
		close(memory_fd);
		return no_memory();
	}
	holder->inode = st.st_ino;
	holder->map = MAP_FAILED;
	memcpy(holder->entry_name, entry_name, SHARED_NAME_MAX);

	pthread_mutex_lock(&lock);
	/* Not a duplicate, which would share the directory's lock with the caller. */
	holder->fds[HOLDER_DIR] = openat(dir->fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	holder->fds[HOLDER_ENTRY] = fcntl(entry->fd, F_DUPFD_CLOEXEC, 0);
	holder->fds[HOLDER_MEMORY] = memory_fd;
	holder->fds[HOLDER_LISTENER] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	list_add(&holder->link, &holders);
	pthread_mutex_unlock(&lock);

	ret = open_and_serve(holder, entry, builder);
	if (ret)
		shared_holder_stop(holder);
	else
		*out = holder;
	return ret;
}

static void remove_entry_if_last(const struct holder *holder)
{
	const int dir = holder->fds[HOLDER_DIR];
	struct holder_list others = {};
	struct stat st;

	if (backoff_flock(&(struct backoff){ LOCK_TIMEOUT_MS }, dir, LOCK_EX))
		return;
	/* An importer has the entry's lock before it listens. */
	if (!flock(holder->fds[HOLDER_ENTRY], LOCK_EX | LOCK_NB) &&
	    !shared_holder_peers(holder, &others) && !others.pids.count &&
	    !fstatat(dir, holder->entry_name, &st, 0) && st.st_ino == holder->inode)
		unlinkat(dir, holder->entry_name, 0);
	flock(dir, LOCK_UN);
	free(others.pids.at);
}

void shared_holder_stop(struct holder *holder)
{
	if (!holder)
		return;
	if (*holder->socket_name)
		unlinkat(holder->fds[HOLDER_DIR], holder->socket_name, 0);
	if (atomic_exchange(&holder->serving, false)) {
		shutdown(holder->fds[HOLDER_LISTENER], SHUT_RDWR);
		pthread_join(holder->thread, NULL);
		remove_entry_if_last(holder);
	}
	if (holder->map != MAP_FAILED)
		munmap(holder->map, 1);
	pthread_mutex_lock(&lock);
	list_del(&holder->link);
	close_fds(holder);
	pthread_mutex_unlock(&lock);
	free(holder);
}

static int is_socket(const struct dirent *file)
{
	const char *name = file->d_name;

	return strlen(name) == SOCKET_NAME_MAX - 2 &&
	       !strcmp(name + 2 * KEY_DIGITS + 1, SOCKET_ENDING);
}

/* @connection is -1 if the holder's backlog is full. Returns 0 to go on to the next. */
typedef int (*holder_fn)(void *arg, int connection, bool builder);

static int visit(int dir_fd, const char *name, uint64_t inode, holder_fn fn, void *arg)
{
	const struct sockaddr_un address = address_of(dir_fd, name);
	int ret = 0, fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), error;

	if (fd < 0)
		return fail_errno("create a socket");
	error = connect(fd, (struct sockaddr *)&address, sizeof(address)) ? errno : 0;
	if (error == ECONNREFUSED)
		unlinkat(dir_fd, name, 0);
	else if ((!error || error == EAGAIN) && strtoull(name, NULL, 16) == inode)
		ret = fn(arg, error ? -1 : fd, !strtoull(name + KEY_DIGITS + 1, NULL, 16));
	close(fd);
	return ret;
}

/* It connects to other entries' sockets too, to remove those that are dead. */
static int for_each_holder(int dir_fd, uint64_t inode, holder_fn fn, void *arg)
{
	struct dirent **files;
	int count = scandirat(dir_fd, ".", &files, is_socket, alphasort), ret = 0;

	if (count < 0)
		return fail_errno("list the directory");
	for (int i = 0; i < count; i++) {
		if (!ret)
			ret = visit(dir_fd, files[i]->d_name, inode, fn, arg);
		free(files[i]);
	}
	free(files);
	return ret;
}

static int add_holder(void *arg, int connection, bool builder)
{
	struct holder_list *list = arg;

	list->has_builder |= builder;
	return vec_push(&list->pids, connection < 0 ? 0 : peer_of(connection).pid);
}

int shared_holders_find(int dir_fd, uint64_t inode, struct holder_list *list)
{
	return for_each_holder(dir_fd, inode, add_holder, list);
}

int shared_holder_peers(const struct holder *holder, struct holder_list *list)
{
	return shared_holders_find(holder->fds[HOLDER_DIR], holder->inode, list);
}

struct descriptor_request {
	struct backoff backoff;
	int (*take)(void *arg, int fd);
	void *arg;
};

/* Returns 1 once a descriptor has been taken. */
static int ask(void *arg, int connection, bool builder)
{
	const struct descriptor_request *request = arg;
	struct backoff backoff = request->backoff;
	union descriptor_message control = {};
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	int fd, ret = 0;

	if (connection < 0 || peer_of(connection).uid != geteuid())
		return 0;
	backoff.limit_ms = ANSWER_TIMEOUT_MS;
	while (!ret && poll(&(struct pollfd){ connection, POLLIN }, 1, 1) <= 0)
		ret = backoff_sleep(&backoff);
	if (ret)
		return ret == -ECANCELED ? ret : 0;
	if (recvmsg(connection, &message, MSG_CMSG_CLOEXEC) != 1 ||
	    control.header.cmsg_len != CMSG_LEN(sizeof(fd)))
		return 0;
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	if (!request->take(request->arg, fd))
		return 1;
	close(fd);
	return 0;
}

int shared_holders_ask(int dir_fd, uint64_t inode, struct backoff *backoff,
		       int (*take)(void *arg, int fd), void *arg)
{
	int ret = for_each_holder(dir_fd, inode, ask,
				  &(struct descriptor_request){ *backoff, take, arg });

	return ret > 0 ? 0 : ret ?: fail(-ENOENT, "no process holds the entry");
}
