// SPDX-License-Identifier: MIT
/* Publishes counter pages, and deals out their lanes. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/counters.h"
#include "core/list.h"

#ifndef MFD_NOEXEC_SEAL
#define MFD_NOEXEC_SEAL 0x8U
#endif

struct publication {
	struct list link;
	union counter_page *page;
	unsigned int users;
	int fd;
	struct stat identity; /* of @fd */
};

static __thread unsigned int counters_lane;
/* Changed under the lock. Each is 0 or belongs to a thread that has a lane of its own. */
_Atomic uint64_t lane_hints[1 << LANE_HINT_BITS];

/* Stands in for a page that could not be published. */
static union counter_page unseen __attribute__((aligned(2 * CACHE_LINE)));

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t exit_key;
static bool sees_exits, sees_forks;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards these; innermost */
static struct list publications = { &publications, &publications };
static bool taken[1 + OWN_LANES];
static unsigned int sharers;

/* A program may close every descriptor, and the number may then be one of its own files'. */
static bool still_open(const struct publication *p)
{
	struct stat now;

	return !fstat(p->fd, &now) && now.st_dev == p->identity.st_dev &&
	       now.st_ino == p->identity.st_ino;
}

static void withdraw(struct publication *p)
{
	if (still_open(p))
		close(p->fd);
	list_del(&p->link);
	free(p);
}

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&lock);
}

/* The child has none of the mappings, and its parent's contexts refuse it before they count. */
static void in_child(void)
{
	struct publication *p;

	while ((p = list_pop(&publications, struct publication, link)))
		withdraw(p);
	for (unsigned int lane = 1; lane <= OWN_LANES; lane++)
		taken[lane] = lane == counters_lane;
	for (size_t i = 0; i < ARRAY_SIZE(lane_hints); i++)
		if (lane_hints[i] && lane_hints[i] != (thread_name() | counters_lane))
			lane_hints[i] = 0;
	pthread_mutex_unlock(&lock);
}

/* Later destructors of this thread may still call the library. */
static void give_lane_back(void *flag)
{
	pthread_mutex_lock(&lock);
	*(bool *)flag = false;
	if (*own_hint() == (thread_name() | counters_lane))
		*own_hint() = 0;
	pthread_mutex_unlock(&lock);
	counters_lane = LANES;
}

static void install_hooks(void)
{
	sees_exits = !pthread_key_create(&exit_key, give_lane_back);
	sees_forks = !pthread_atfork(before_fork, in_parent, in_child);
}

/* After dlclose(), a thread's exit must not call into the library. */
static void __attribute__((destructor)) remove_hooks(void)
{
	if (sees_exits)
		pthread_key_delete(exit_key);
}

static unsigned int claim_lane(void)
{
	unsigned int lane = 1;

	pthread_once(&once, install_hooks);
	pthread_mutex_lock(&lock);
	while (lane <= OWN_LANES && taken[lane])
		lane++;
	if (lane <= OWN_LANES)
		taken[lane] = true;
	else
		lane += sharers++ % (LANES - OWN_LANES);
	if (lane <= OWN_LANES && !*own_hint())
		*own_hint() = thread_name() | lane;
	pthread_mutex_unlock(&lock);

	/* If this fails, the lane is only lost to later threads. */
	if (lane <= OWN_LANES && sees_exits)
		pthread_setspecific(exit_key, &taken[lane]);
	return lane;
}

unsigned int find_lane(void)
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
	return sees_forks && !getrlimit(RLIMIT_FSIZE, &limit) &&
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

	/* It must not take the place of a standard stream that is closed. */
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
	header->header_size = header->lane_size = sizeof(unseen.lanes[0]);
	header->nr_lanes = LANES;
	header->pid = getpid();
	header->pid_ns = stat("/proc/self/ns/pid", &ns) ? 0 : ns.st_ino;
	snprintf(header->device, sizeof(header->device), "%s", device);
}

/* Readers pass over it until it is sealed. From then on only this mapping can write it. */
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

static struct publication *publish(const char *device)
{
	struct publication *p = may_publish() ? calloc(1, sizeof(*p)) : NULL;

	if (!p)
		return NULL;
	p->fd = create_memfd();
	if (p->fd >= 0 && !fstat(p->fd, &p->identity))
		p->page = map_page(p->fd, device);
	if (p->page) {
		list_add(&p->link, &publications);
		return p;
	}
	if (p->fd >= 0)
		close(p->fd);
	free(p);
	return NULL;
}

static struct publication *find_device(const char *device)
{
	struct publication *p;

	list_for_each_entry(p, &publications, link)
		if (!strcmp(p->page->header.device, device) && still_open(p))
			return p;
	return NULL;
}

union counter_page *counters_open(const char *device)
{
	struct publication *p;

	pthread_once(&once, install_hooks);
	pthread_mutex_lock(&lock);
	p = find_device(device) ?: publish(device);
	if (p)
		p->users++;
	pthread_mutex_unlock(&lock);
	return p ? p->page : &unseen;
}

void counters_close(union counter_page *page)
{
	struct publication *p;

	pthread_mutex_lock(&lock);
	list_for_each_entry(p, &publications, link) {
		if (p->page == page && !--p->users) {
			munmap(page, sizeof(*page));
			withdraw(p);
			break;
		}
	}
	pthread_mutex_unlock(&lock);
}
