// SPDX-License-Identifier: MIT
/* Publishes counter pages, and assigns their lanes to threads. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/counters.h"
#include "core/fork.h"
#include "core/list.h"

#ifndef MFD_NOEXEC_SEAL
#define MFD_NOEXEC_SEAL 0x8U
#endif

struct published_page {
	struct list link;
	union counter_page *page;
	unsigned int users;
	int fd;
	struct stat identity; /* of @fd */
};

static __thread unsigned int counters_lane;
/* Written under the lock. Each hint is 0 or belongs to a thread that has a private lane. */
_Atomic uint64_t counters_hints[1 << LANE_HINT_BITS];

/* Used in place of a page that could not be published. */
static union counter_page private_page __attribute__((aligned(2 * CACHE_LINE)));

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t exit_key;
static bool has_exit_hook, has_fork_hooks;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* protects these; innermost lock */
static struct list published = { &published, &published };
static bool lane_used[1 + PRIVATE_LANES];
static unsigned int next_shared;

/* A program may close every descriptor, and then reuse our number for a file of its own. */
static bool still_open(const struct published_page *p)
{
	struct stat now;

	return !fstat(p->fd, &now) && now.st_dev == p->identity.st_dev &&
	       now.st_ino == p->identity.st_ino;
}

static void unpublish(struct published_page *p)
{
	if (still_open(p))
		close(p->fd);
	list_del(&p->link);
	free(p);
}

DEFINE_FORK_LOCK(lock)

/*
 * The child inherits none of the mappings. It never writes to them, since calls on the parent's
 * contexts fail before they count anything.
 */
static void after_fork_child(void)
{
	struct published_page *p;

	while ((p = list_pop(&published, struct published_page, link)))
		unpublish(p);
	for (unsigned int lane = 1; lane <= PRIVATE_LANES; lane++)
		lane_used[lane] = lane == counters_lane;
	for (size_t i = 0; i < ARRAY_SIZE(counters_hints); i++)
		if (counters_hints[i] && counters_hints[i] != (thread_key() | counters_lane))
			counters_hints[i] = 0;
	pthread_mutex_unlock(&lock);
}

/* Runs at thread exit. Later destructors may still call the library, and then use a shared lane. */
static void release_lane(void *flag)
{
	pthread_mutex_lock(&lock);
	*(bool *)flag = false;
	if (*thread_hint() == (thread_key() | counters_lane))
		*thread_hint() = 0;
	pthread_mutex_unlock(&lock);
	counters_lane = LANES;
}

static void install_hooks(void)
{
	has_exit_hook = !pthread_key_create(&exit_key, release_lane);
	has_fork_hooks = !pthread_atfork(fork_prepare, fork_parent, after_fork_child);
}

/* After dlclose(), a thread's exit must not call into the library. */
static void __attribute__((destructor)) remove_hooks(void)
{
	if (has_exit_hook)
		pthread_key_delete(exit_key);
}

static unsigned int claim_lane(void)
{
	unsigned int lane = 1;

	pthread_once(&once, install_hooks);
	pthread_mutex_lock(&lock);
	while (lane <= PRIVATE_LANES && lane_used[lane])
		lane++;
	if (lane <= PRIVATE_LANES)
		lane_used[lane] = true;
	else
		lane += next_shared++ % (LANES - PRIVATE_LANES);
	if (lane <= PRIVATE_LANES && !*thread_hint())
		*thread_hint() = thread_key() | lane;
	pthread_mutex_unlock(&lock);

	/* If this fails, the only loss is that later threads cannot reuse the lane. */
	if (lane <= PRIVATE_LANES && has_exit_hook)
		pthread_setspecific(exit_key, &lane_used[lane]);
	return lane;
}

unsigned int counters_find_lane(void)
{
	if (!counters_lane)
		counters_lane = claim_lane();
	return counters_lane;
}

static bool may_publish(void)
{
	const char *off = getenv("GMM_NO_COUNTERS");
	struct rlimit limit;

	if (off && *off && strcmp(off, "0") != 0)
		return false;
	/* Going over this limit raises SIGXFSZ. */
	return has_fork_hooks && !getrlimit(RLIMIT_FSIZE, &limit) &&
	       limit.rlim_cur >= sizeof(union counter_page);
}

static int create_memfd(void)
{
	const unsigned int flags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
	int low, fd = memfd_create(GMM_COUNTERS_NAME, flags | MFD_NOEXEC_SEAL);

	if (fd < 0 && errno == EINVAL)
		fd = memfd_create(GMM_COUNTERS_NAME, flags);
	if (fd < 0 || fd > STDERR_FILENO)
		return fd;

	/* Do not take the number of a standard stream that is closed. */
	low = fd;
	fd = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
	close(low);
	return fd;
}

static void write_header(struct counters_header *header, const char *device)
{
	struct stat ns;

	memcpy(header->magic, COUNTERS_MAGIC, sizeof(header->magic));
	header->version = COUNTERS_VERSION;
	header->header_size = header->lane_size = sizeof(private_page.lanes[0]);
	header->nr_lanes = LANES;
	header->pid = getpid();
	header->pid_ns = stat("/proc/self/ns/pid", &ns) ? 0 : ns.st_ino;
	snprintf(header->device, sizeof(header->device), "%s", device);
}

/* Readers ignore the page until it is sealed. After that, only this mapping can write to it. */
static union counter_page *map_page(int fd, const char *device)
{
	const int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL;
	union counter_page *page;

	if (ftruncate(fd, sizeof(*page)))
		return NULL;
	page = mmap(NULL, sizeof(*page), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (page == MAP_FAILED)
		return NULL;
	write_header(&page->header, device);
	if (!madvise(page, sizeof(*page), MADV_DONTFORK) && !fcntl(fd, F_ADD_SEALS, seals))
		return page;
	munmap(page, sizeof(*page));
	return NULL;
}

static struct published_page *publish(const char *device)
{
	struct published_page *p = may_publish() ? calloc(1, sizeof(*p)) : NULL;

	if (!p)
		return NULL;
	p->fd = create_memfd();
	if (p->fd >= 0 && !fstat(p->fd, &p->identity))
		p->page = map_page(p->fd, device);
	if (p->page) {
		list_add(&p->link, &published);
		return p;
	}
	if (p->fd >= 0)
		close(p->fd);
	free(p);
	return NULL;
}

static struct published_page *find_device(const char *device)
{
	struct published_page *p;

	list_for_each_entry(p, &published, link)
		if (!strcmp(p->page->header.device, device) && still_open(p))
			return p;
	return NULL;
}

union counter_page *counters_open(const char *device)
{
	struct published_page *p;

	pthread_once(&once, install_hooks);
	pthread_mutex_lock(&lock);
	p = find_device(device) ?: publish(device);
	if (p)
		p->users++;
	pthread_mutex_unlock(&lock);
	return p ? p->page : &private_page;
}

void counters_close(union counter_page *page)
{
	struct published_page *p;

	pthread_mutex_lock(&lock);
	list_for_each_entry(p, &published, link) {
		if (p->page == page && !--p->users) {
			munmap(page, sizeof(*page));
			unpublish(p);
			break;
		}
	}
	pthread_mutex_unlock(&lock);
}
