// SPDX-License-Identifier: GPL-2.0
/* The counters that a process publishes, read as a monitor would. */
#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <libgmm/counters.h>

#include "../kmod/util.h"
#include "graph_model.h"

#define VALUE(name) published().values[GMM_COUNTER_##name]
#define ON_HOST GMM_OPTS(gmm_opts, .device = "host")

/* How many pages this process has open. *@fd is the last. */
static int find_pages(int *fd)
{
	DIR *list = opendir("/proc/self/fd");
	const struct dirent *entry;
	int count = 0;

	MUST(list);
	while ((entry = readdir(list))) {
		char link[64] = "";

		if (readlinkat(dirfd(list), entry->d_name, link, sizeof(link) - 1) > 0 &&
		    strstr(link, "/memfd:" GMM_COUNTERS_NAME)) {
			*fd = (int)strtol(entry->d_name, NULL, 10);
			count++;
		}
	}
	closedir(list);
	return count;
}

static int nr_pages(void)
{
	return find_pages(&(int){ 0 });
}

static int page_fd(void)
{
	int fd = -1;

	MUST(find_pages(&fd) == 1);
	return fd;
}

static void *copy_page(size_t *size)
{
	int fd = page_fd();
	struct stat file;
	void *copy;

	MUST(!fstat(fd, &file) && (copy = malloc(file.st_size)));
	MUST(pread(fd, copy, file.st_size, 0) == file.st_size);
	*size = file.st_size;
	return copy;
}

static struct gmm_counters published(void)
{
	struct gmm_counters counters = { .size = sizeof(counters) };
	size_t size;
	void *copy = copy_page(&size);

	must(gmm_counters_parse(copy, size, &counters));
	free(copy);
	return counters;
}

RIG_FIXTURE(counters, NULL)

TEST_F(counters, name_their_process_and_device)
{
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm_counters counters = published();

	OK(gmm_query(GMM, &info));
	EXPECT_STREQ(info.device, counters.device);
	EXPECT_EQ(getpid(), counters.pid);
	EXPECT_EQ(FD_CLOEXEC, fcntl(page_fd(), F_GETFD));
	EXPECT_EQ(-1, write(page_fd(), "x", 1));
	EXPECT_EQ(-1, ftruncate(page_fd(), 0));
}

/* They are read first, since a query empties the thread cache. */
TEST_F(counters, follow_the_pools_through_thread_cache_growth_and_trim)
{
	static const size_t sizes[] = { 1, 4096, 4096, 4096, 70000, 5 * MIB };
	unsigned int seed = 1;
	gmm_id ids[16] = {};

	for (int step = 1; step <= 2000; step++) {
		gmm_id *id = &ids[rand_r(&seed) % 16];
		struct gmm_counters counters;

		if (*id) {
			OK(gmm_free(GMM, *id));
			*id = 0;
		} else {
			OK(gmm_alloc(GMM, sizes[rand_r(&seed) % 6],
				     GMM_OPTS(gmm_alloc_opts, .place = (id - ids) % 2), id));
		}
		if (step % 300 == 0)
			OK(gmm_pool_trim(GMM, step / 300 % 2, 0));
		if (step % 100)
			continue;
		counters = published();
		ASSERT_EQ(pool_info(RIG, GMM_HOST).used, counters.values[GMM_COUNTER_HOST_USED]);
		ASSERT_EQ(pool_info(RIG, GMM_HOST).reserved,
			  counters.values[GMM_COUNTER_HOST_RESERVED]);
		ASSERT_EQ(pool_info(RIG, GMM_DEVICE).used,
			  counters.values[GMM_COUNTER_DEVICE_USED]);
		ASSERT_EQ(pool_info(RIG, GMM_DEVICE).reserved,
			  counters.values[GMM_COUNTER_DEVICE_RESERVED]);
	}
}

TEST_F(counters, count_adoptions_and_registered_bytes)
{
	const uint64_t kept = !access("/dev/gmm", R_OK);
	void *memory = map(NULL, MIB);
	gmm_id first = adopted(RIG, memory, MIB, 0).id;

	EXPECT_EQ(RIG->gpu ? MIB : 0, VALUE(REGISTERED));
	OK(gmm_free(GMM, adopted(RIG, memory, MIB, 0).id));
	OK(gmm_free(GMM, first));
	OK(gmm_free(GMM, adopted(RIG, memory, MIB, 0).id));
	EXPECT_EQ(1 + kept, VALUE(REGISTRATION_HITS));
	EXPECT_EQ(2 - kept, VALUE(REGISTRATION_MISSES));
	OK(gmm_flush(GMM));
	EXPECT_EQ(0, VALUE(REGISTERED));
}

TEST_F(counters, count_the_cast_cache)
{
	struct gmm_tensor source = patterned(RIG, SIZE, GMM_DEVICE, 1);
	struct gmm_list *results;

	source.dtype = GMM_F32;
	for (int i = 0; i < 3; i++) {
		OK(gmm_cast_cached(STREAM, LIST(NULL, source), GMM_BF16, NULL, &results));
		gmm_list_release(results);
	}
	EXPECT_EQ(2, VALUE(CAST_HITS));
	EXPECT_EQ(1, VALUE(CAST_MISSES));
}

TEST_F(counters, count_launches_refusals_and_the_graph_cache)
{
	struct model m = capture(RIG, 1);
	const struct gmm_list *list = LIST(NAMES("in", "out"), m.in, m.out);
	struct gmm_graph_cache *cache;

	OK(gmm_graph_cache_create(GMM, NULL, &cache));
	OK(gmm_graph_launch(m.graph, STREAM));
	for (int i = 0; i < 3; i++)
		OK(gmm_graph_cache_launch(cache, STREAM, "key", list, through_scratch, NULL));
	EXPECT_EQ(2, VALUE(GRAPH_HITS));
	EXPECT_EQ(1, VALUE(GRAPH_MISSES));

	OK(gmm_free(GMM, m.in.id));
	EXPECT_EQ(-ESTALE, gmm_graph_launch(m.graph, STREAM));
	EXPECT_EQ(-ESTALE,
		  gmm_graph_cache_launch(cache, STREAM, "key", list, through_scratch, NULL));
	EXPECT_EQ(-ESTALE,
		  gmm_graph_cache_launch(cache, STREAM, "new", list, through_scratch, NULL));
	EXPECT_EQ(4, VALUE(LAUNCHES));
	EXPECT_EQ(3, VALUE(REFUSALS));
}

TEST_F(counters, count_files_and_the_shared_cache)
{
	const char *path = scratch("a.safetensors");
	const struct gmm_shared_opts *shared =
		GMM_OPTS(gmm_shared_opts, .folder = scratch("cache"), .flags = GMM_SHARED_REQUIRE);
	struct gmm_list *list;

	OK(gmm_save(GMM, path, LIST(NAMES("a"), patterned(RIG, 3 * MIB, GMM_DEVICE, 1)), NULL));
	EXPECT_EQ(3 * MIB, VALUE(SAVED));
	OK(gmm_load(GMM, path, GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_VERIFY_FIRST), &list));
	gmm_list_release(list);
	EXPECT_EQ(3 * MIB, VALUE(LOADED));

	for (int i = 0; i < 3; i++)
		OK(gmm_shared_load(GMM, path, NULL, shared, &list));
	EXPECT_EQ(2, VALUE(SHARED_HITS));
	EXPECT_EQ(1, VALUE(SHARED_MISSES));
	EXPECT_EQ(6 * MIB, VALUE(LOADED));
}

/* More than there are lanes, and all alive at once. */
#define THREADS 300
#define ROUNDS 300

struct shared {
	struct gmm *gmm;
	pthread_barrier_t all;
};

/* Leaves 256 bytes allocated. */
static void *churn(void *arg)
{
	struct shared *shared = arg;
	gmm_id id;

	must(gmm_alloc(shared->gmm, 256, NULL, &id));
	pthread_barrier_wait(&shared->all);
	for (int i = 0; i < ROUNDS; i++) {
		must(gmm_alloc(shared->gmm, 512, NULL, &id));
		must(gmm_free(shared->gmm, id));
	}
	return NULL;
}

TEST_F(counters, lose_nothing_among_threads_that_come_and_go)
{
	struct shared shared = { GMM };
	pthread_t threads[THREADS];
	uint64_t before = VALUE(HOST_USED);
	pthread_attr_t small;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, MIB);
	pthread_barrier_init(&shared.all, NULL, THREADS);
	for (int wave = 1; wave <= 2; wave++) {
		for (int i = 0; i < THREADS; i++)
			ASSERT_EQ(0, pthread_create(&threads[i], &small, churn, &shared));
		for (int i = 0; i < THREADS; i++)
			pthread_join(threads[i], NULL);
		EXPECT_EQ(before + wave * THREADS * 256, VALUE(HOST_USED));
	}
}

TEST_F(counters, are_shared_by_the_contexts_of_one_device)
{
	uint64_t used = VALUE(HOST_USED), reserved = VALUE(HOST_RESERVED);
	struct gmm *second;
	gmm_id id;

	OK(gmm_open(NULL, &second));
	OK(gmm_alloc(second, MIB, NULL, &id));
	OK(gmm_adopt(second, map(NULL, MIB), MIB, NULL, &id));
	EXPECT_EQ(used + MIB, VALUE(HOST_USED));
	gmm_close(second);
	EXPECT_EQ(reserved, VALUE(HOST_RESERVED));
	EXPECT_EQ(0, VALUE(REGISTERED));
	EXPECT_EQ(1, VALUE(REGISTRATION_MISSES));
	words(RIG, 256, GMM_HOST);
	EXPECT_EQ(used + 256, VALUE(HOST_USED));

	OK(gmm_open(ON_HOST, &second));
	EXPECT_EQ(1 + RIG->gpu, nr_pages());
	gmm_close(second);
	rig_close(RIG);
	EXPECT_EQ(0, nr_pages());
}

/* One thread, so that a child may use the library under ThreadSanitizer too. */
static struct gmm *open_and_allocate(size_t size)
{
	struct gmm *gmm;
	gmm_id id;

	must(gmm_open(
		GMM_OPTS(gmm_opts, .device = "host", .threads = 1, .flags = GMM_OPEN_NO_MODULE),
		&gmm));
	must(gmm_alloc(gmm, size, NULL, &id));
	return gmm;
}

TEST(a_child_has_a_page_of_its_own_or_none)
{
	struct gmm *gmm = open_and_allocate(256);
	pid_t child = fork();
	gmm_id id;

	if (!child) {
		MUST(!nr_pages() && gmm_alloc(gmm, 256, NULL, &id) == -ECHILD);
		gmm_close(gmm);
		open_and_allocate(1024);
		_exit(VALUE(HOST_USED) != 1024 || published().pid != (uint64_t)getpid());
	}
	EXPECT_EQ(0, wait_for(child));
	EXPECT_EQ(256, VALUE(HOST_USED));
	gmm_close(gmm);
}

TEST(a_descriptor_that_the_program_took_over_is_left_alone)
{
	struct gmm *second, *first = open_and_allocate(256);
	int fd = page_fd();
	pid_t child;

	ASSERT_EQ(fd, dup2(STDERR_FILENO, fd));
	child = fork();
	if (!child)
		_exit(fcntl(fd, F_GETFD) < 0);
	EXPECT_EQ(0, wait_for(child));

	second = open_and_allocate(512);
	gmm_close(first);
	EXPECT_EQ(0, fcntl(fd, F_GETFD));
	EXPECT_EQ(512, VALUE(HOST_USED));
	gmm_close(second);
}

TEST(a_closed_standard_stream_stays_closed)
{
	close(STDIN_FILENO);
	open_and_allocate(256);
	EXPECT_EQ(-1, fcntl(STDIN_FILENO, F_GETFD));
	EXPECT_EQ(256, VALUE(HOST_USED));
}

static void filter_memfd_create(uint32_t action)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, action),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, code }))
		_exit(KSFT_SKIP);
}

static void refuse_memfds(void)
{
	filter_memfd_create(SECCOMP_RET_ERRNO | EPERM);
}

static void turn_them_off(void)
{
	filter_memfd_create(SECCOMP_RET_KILL_PROCESS);
	setenv("GMM_NO_COUNTERS", "1", 1);
}

static void limit_file_size(void)
{
	MUST(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 4096, 4096 }));
}

TEST(a_context_works_where_nothing_can_be_published)
{
	void (*const restrictions[])(void) = { limit_file_size, refuse_memfds, turn_them_off };

	for (size_t i = 0; i < ARRAY_SIZE(restrictions); i++) {
		pid_t child = fork();
		int status;

		if (!child) {
			struct gmm *gmm;

			restrictions[i]();
			gmm = open_and_allocate(256);
			status = nr_pages();
			gmm_close(gmm);
			_exit(status);
		}
		status = wait_for(child);
		if (status == KSFT_SKIP)
			SKIP(return, "the kernel has no seccomp filters");
		EXPECT_EQ(0, status);
	}
}

/* A page of memory each for the header and for two lanes. */
static char *fake_page;

static uint64_t *lane(int number)
{
	return (uint64_t *)(fake_page + number * PAGE);
}

/* One thread allocates, and another frees. */
static void work_meanwhile(int signal)
{
	MUST(!mprotect(lane(2), PAGE, PROT_READ | PROT_WRITE));
	lane(1)[GMM_COUNTER_HOST_USED] += 1000 * MIB;
	lane(2)[GMM_COUNTER_HOST_USED] -= 1000 * MIB;
}

TEST(a_reader_that_is_preempted_between_two_lanes_is_not_misled)
{
	const uint32_t layout[] = { 1, PAGE, 2, PAGE };
	struct gmm_counters c = { .size = sizeof(c) };

	fake_page = memset(map(NULL, 3 * PAGE), 0, 3 * PAGE);
	memcpy(fake_page, "gmmcount", sizeof("gmmcount"));
	memcpy(fake_page + 8, layout, sizeof(layout));
	memcpy(fake_page + 40, "host", sizeof("host"));
	lane(1)[GMM_COUNTER_HOST_RESERVED] = 2 * MIB;
	lane(1)[GMM_COUNTER_HOST_USED] = MIB;
	MUST(!sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = work_meanwhile }, NULL));
	MUST(!mprotect(lane(2), PAGE, PROT_NONE));

	OK(gmm_counters_parse(fake_page, 3 * PAGE, &c));
	EXPECT_EQ(1001 * MIB, lane(1)[GMM_COUNTER_HOST_USED]);
	EXPECT_EQ(MIB, c.values[GMM_COUNTER_HOST_USED]);
}

/* Each copy is exactly as large as it is said to be, so ASan sees any read beyond. */
TEST(no_damage_takes_the_reader_out_of_bounds)
{
	struct gmm_counters c = { .size = sizeof(c) };
	struct gmm *gmm = open_and_allocate(256);
	unsigned int seed = 1, accepted = 0;
	size_t whole;
	char *page = copy_page(&whole);

	for (int round = 0; round < 2000; round++) {
		size_t size = round % 4 ? whole : 1 + rand_r(&seed) % (round % 8 ? whole : 100);
		char *copy = memcpy(malloc(size), page, size);
		int ret;

		for (int i = 0; i < 3; i++)
			copy[rand_r(&seed) % (i ? 400 : 64) % size] = (char)rand_r(&seed);
		ret = gmm_counters_parse(copy, size, &c);
		free(copy);
		ASSERT_TRUE(!ret || ret == -EBADMSG || ret == -EOPNOTSUPP);
		accepted += !ret;
		for (int i = 0; i < GMM_NR_COUNTERS; i++)
			ASSERT_LE(c.values[i], INT64_MAX);
		ASSERT_LE(c.values[GMM_COUNTER_HOST_USED], c.values[GMM_COUNTER_HOST_RESERVED]);
	}
	EXPECT_GT(accepted, 100);
	EXPECT_LT(accepted, 1900);
	FAILS(EINVAL, "aligned", gmm_counters_parse(page + 1, whole - 1, &c));
	page[8] = 2;
	FAILS(EOPNOTSUPP, "version 2", gmm_counters_parse(page, whole, &c));
	free(page);
	gmm_close(gmm);
}

TEST_HARNESS_MAIN
