// SPDX-License-Identifier: GPL-2.0
/* The registration cache for a caller's resource, with and without the module. */
#include <pthread.h>
#include <stdatomic.h>

#include "driver.h"
#include "fixture.h"

static struct gmm_rcache *cache;
static atomic_int live, registered, capacity, overlaps;
static void (*in_callback)(void);
static bool exclusive;

#define PAGES 64
static char *base;
static atomic_int page_users[PAGES];

static void count_pages(const struct gmm_registration *r, int change)
{
	for (size_t i = ((char *)r->addr - base) / PAGE;
	     i < PAGES && base + i * PAGE < (char *)r->addr + r->bytes; i++)
		overlaps += atomic_fetch_add(&page_users[i], change) + change > 1;
}

static int reg(void *arg, struct gmm_registration *r)
{
	if (in_callback)
		in_callback();
	if (++live > capacity) {
		live--;
		return -ENOSPC;
	}
	if (exclusive)
		count_pages(r, 1);
	registered++;
	r->cookie = malloc(1);
	return 0;
}

static void dereg(void *arg, const struct gmm_registration *r)
{
	if (in_callback)
		in_callback();
	if (exclusive)
		count_pages(r, -1);
	free(r->cookie);
	live--;
}

#define CREATE(...)                                                                                \
	must(gmm_rcache_create(GMM_OPTS(gmm_rcache_opts, .reg = reg, .dereg = dereg, __VA_ARGS__), \
			       &cache))

static struct gmm_rcache_info info(void)
{
	struct gmm_rcache_info now = { .size = sizeof(now) };

	must(gmm_rcache_query(cache, &now));
	return now;
}

static const struct gmm_registration *get(size_t offset, size_t size, uint64_t access)
{
	const struct gmm_registration *r;

	must(gmm_rcache_get(cache, base + offset, size, access, &r));
	must_syscall((char *)r->addr <= base + offset &&
			     (char *)r->addr + r->bytes >= base + offset + size &&
			     !(access & ~r->access),
		     "it does not serve the request");
	return r;
}

/* Returns the size of the registration. */
static size_t use(size_t offset, size_t size, uint64_t access)
{
	const struct gmm_registration *r = get(offset, size, access);
	size_t bytes = r->bytes;

	gmm_rcache_put(cache, r);
	return bytes;
}

FIXTURE(rcache){};

FIXTURE_SETUP(rcache)
{
	base = memset(map(NULL, PAGES * PAGE), 1, PAGES * PAGE);
	capacity = INT32_MAX;
}

FIXTURE_TEARDOWN(rcache)
{
	in_callback = NULL;
	gmm_rcache_destroy(cache);
	EXPECT_EQ(0, (int)live);
	EXPECT_FALSE(leaked());
}

#define WITH_MODULE()           \
	if (!info().module_abi) \
	SKIP(return, "needs the module")

TEST_F(rcache, without_the_module_nothing_is_kept)
{
	const struct gmm_registration *held;

	CREATE();
	if (info().module_abi)
		SKIP(return, "the module is loaded");
	held = get(100, PAGE, 0);
	EXPECT_EQ(base, held->addr);
	EXPECT_EQ(2 * PAGE, held->bytes);
	use(100, PAGE, 0);
	gmm_rcache_put(cache, held);
	EXPECT_EQ(2, (int)registered);
	EXPECT_EQ(0, (int)live);
	FAILS(ENODEV, "gmm.ko",
	      gmm_rcache_create(GMM_OPTS(gmm_rcache_opts, .reg = reg, .dereg = dereg,
					 .flags = GMM_RCACHE_REQUIRE_MODULE),
				&cache));
}

TEST_F(rcache, bad_arguments_are_refused)
{
	const struct gmm_registration *r;

	FAILS(EINVAL, "both callbacks", gmm_rcache_create(NULL, &cache));
	FAILS(EINVAL, "unknown flags",
	      gmm_rcache_create(GMM_OPTS(gmm_rcache_opts, .flags = 64), &cache));
	FAILS(EINVAL, "NULL", gmm_rcache_get(NULL, base, 1, 0, &r));
	CREATE();
	FAILS(EINVAL, "0 bytes", gmm_rcache_get(cache, base, 0, 0, &r));
	FAILS(EFAULT, "wrap", gmm_rcache_get(cache, base, SIZE_MAX, 0, &r));
	capacity = 0;
	FAILS(ENOSPC, "register callback", gmm_rcache_get(cache, base, 1, 0, &r));
	EXPECT_EQ(0, info().count);
	if (!info().module_abi)
		return;
	munmap(base + PAGE, PAGE);
	FAILS(EFAULT, "not mapped", gmm_rcache_get(cache, base, 2 * PAGE, 0, &r));
}

TEST_F(rcache, any_part_of_a_range_hits_with_any_part_of_its_access)
{
	CREATE();
	WITH_MODULE();
	use(0, PAGES * PAGE, 3);
	for (size_t at = 0; at < PAGES * PAGE; at += 1000)
		use(at, 1, at % 4);
	EXPECT_EQ(1, (int)registered);
	EXPECT_EQ(PAGE, use(0, 1, 4));
	EXPECT_EQ(2, (int)live);
}

TEST_F(rcache, overlaps_merge_and_a_held_part_lives_on)
{
	const struct gmm_registration *held;

	CREATE();
	WITH_MODULE();
	held = get(0, 2 * PAGE, 0);
	use(4 * PAGE, 2 * PAGE, 0);
	EXPECT_EQ(6 * PAGE, use(PAGE, 4 * PAGE, 0));
	EXPECT_EQ(2, info().merges);
	EXPECT_EQ(2, (int)live);
	EXPECT_EQ(2 * PAGE, held->bytes);
	gmm_rcache_put(cache, held);
	EXPECT_EQ(1, (int)live);
	EXPECT_EQ(6 * PAGE, use(0, 1, 0));
}

TEST_F(rcache, neighbours_on_one_page_and_large_ranges_stay_apart)
{
	CREATE(.max_merged = 8 * PAGE);
	WITH_MODULE();
	use(0, 2 * PAGE + 100, 0);
	EXPECT_EQ(3 * PAGE, use(2 * PAGE + 100, 2 * PAGE, 0));
	use(16 * PAGE, 8 * PAGE, 0);
	EXPECT_EQ(2 * PAGE, use(23 * PAGE, 2 * PAGE, 0));
	EXPECT_EQ(0, info().merges);
}

static void refuse_once(void)
{
	capacity = registered == 1 && capacity && !live ? 0 : INT32_MAX;
}

TEST_F(rcache, a_refused_merge_is_tried_alone)
{
	CREATE();
	WITH_MODULE();
	use(0, 2 * PAGE, 0);
	in_callback = refuse_once;
	EXPECT_EQ(2 * PAGE, use(PAGE, 2 * PAGE, 0));
}

TEST_F(rcache, the_budget_evicts_the_idle_and_spares_the_recent)
{
	const struct gmm_registration *held;

	CREATE(.max_bytes = 4 * PAGE);
	WITH_MODULE();
	held = get(0, 1, 0);
	for (size_t i = 1; i < 20; i++) {
		use(i * PAGE, 1, 0);
		use(PAGE, 1, 0);
		EXPECT_LE((int)live, 4);
	}
	gmm_rcache_put(cache, held);
	use(0, 1, 0);
	EXPECT_EQ(20, (int)registered);

	use(32 * PAGE, 5 * PAGE, 0);
	EXPECT_EQ(4 * PAGE, info().bytes);
	OK(gmm_rcache_flush(cache));
	EXPECT_EQ(0, (int)live);
}

TEST_F(rcache, what_exceeds_the_count_is_kept_only_while_held)
{
	const struct gmm_registration *held[3];

	CREATE(.max_count = 2);
	WITH_MODULE();
	for (size_t i = 0; i < 3; i++)
		held[i] = get(i * PAGE, 1, 0);
	for (size_t i = 0; i < 3; i++)
		gmm_rcache_put(cache, held[i]);
	EXPECT_EQ(2, (int)live);
}

TEST_F(rcache, a_full_resource_evicts)
{
	CREATE();
	capacity = 2;
	for (size_t i = 0; i < 10; i++)
		use(i * PAGE, 1, 0);
	EXPECT_EQ(info().module_abi ? 8 : 0, info().evictions);
}

TEST_F(rcache, a_dead_range_is_deregistered_without_a_call)
{
	const struct gmm_registration *held;

	CREATE();
	WITH_MODULE();
	use(0, PAGE, 0);
	use(PAGE, PAGE, 0);
	held = get(2 * PAGE, PAGE, 0);
	map(base, PAGE);
	madvise(base + PAGE, 2 * PAGE, MADV_DONTNEED);
	EXPECT_TRUE(EVENTUALLY(live == 1 && info().invalidations == 3));
	gmm_rcache_put(cache, held);
	EXPECT_EQ(0, (int)live);
}

static atomic_bool blocked, unblock;

static void block_the_reaper(void)
{
	if (gettid() == getpid())
		return;
	blocked = true;
	(void)EVENTUALLY(unblock);
}

TEST_F(rcache, a_hit_does_not_rely_on_the_reaper)
{
	CREATE();
	WITH_MODULE();
	use(0, PAGE, 0);
	use(PAGE, PAGE, 0);
	in_callback = block_the_reaper;
	map(base, PAGE);
	ASSERT_TRUE(EVENTUALLY(blocked));
	map(base + PAGE, PAGE);
	use(PAGE, PAGE, 0);
	EXPECT_EQ(3, (int)registered);
	unblock = true;
}

static void call_the_cache(void)
{
	static __thread bool inside;

	if (inside)
		return;
	inside = true;
	use((PAGES - 1) * PAGE, 1, 0);
	must(gmm_rcache_flush(cache));
	inside = false;
}

TEST_F(rcache, callbacks_may_call_the_cache)
{
	CREATE();
	in_callback = call_the_cache;
	use(0, PAGE, 0);
	map(base, PAGE);
	EXPECT_TRUE(EVENTUALLY(!info().count));
	EXPECT_EQ(3, (int)registered);
}

TEST_F(rcache, a_forked_child_is_refused)
{
	const struct gmm_registration *held, *r;
	pid_t child;

	CREATE();
	held = get(0, PAGE, 0);
	child = fork();
	if (!child) {
		gmm_rcache_put(cache, held);
		_exit(gmm_rcache_get(cache, base, PAGE, 0, &r) != -ECHILD || live != 1);
	}
	EXPECT_EQ(0, wait_for(child));
}

TEST_F(rcache, an_exclusive_cache_registers_exact_bytes_and_no_page_twice)
{
	const struct gmm_registration *held, *r;

	exclusive = true;
	CREATE(.flags = GMM_RCACHE_EXCLUSIVE);
	held = get(100, PAGE, 0);
	EXPECT_EQ(PAGE, held->bytes);
	FAILS(EBUSY, "shares a page", gmm_rcache_get(cache, base + PAGE + 100, PAGE, 0, &r));
	gmm_rcache_put(cache, held);
	EXPECT_EQ(info().module_abi ? 2 * PAGE : PAGE, use(PAGE + 100, PAGE, 0));
	use(PAGE, 1, 1);
	EXPECT_EQ(0, (int)overlaps);
}

static void *use_at_random(void *arg)
{
	unsigned int seed = (uintptr_t)arg;

	for (int i = 0; i < 3000; i++) {
		const size_t at = rand_r(&seed) % ((PAGES - 4) * PAGE),
			     size = 1 + rand_r(&seed) % (3 * PAGE);
		const struct gmm_registration *r;
		int ret = gmm_rcache_get(cache, base + at, size, rand_r(&seed) % 2, &r);

		if (ret == -EBUSY && exclusive)
			continue;
		must(ret);
		must_syscall((char *)r->addr <= base + at &&
				     (char *)r->addr + r->bytes >= base + at + size,
			     "it does not contain the range");
		/* A sanitizer reports this if it has been deregistered. */
		(void)*(volatile char *)r->cookie;
		if (i % 16 == 0)
			madvise(base + at / PAGE * PAGE, PAGE, MADV_DONTNEED);
		gmm_rcache_put(cache, r);
	}
	return NULL;
}

static void race(void)
{
	pthread_t threads[3];

	for (uintptr_t i = 0; i < ARRAY_SIZE(threads); i++)
		must_syscall(!pthread_create(&threads[i], NULL, use_at_random, (void *)i),
			     "thread");
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	must(gmm_rcache_flush(cache));
}

TEST_F(rcache, threads_race_with_merges_evictions_and_discards)
{
	CREATE(.max_count = 12, .max_merged = 8 * PAGE);
	race();
	EXPECT_EQ(0, (int)live);
}

TEST_F(rcache, threads_never_overlap_in_an_exclusive_cache)
{
	exclusive = true;
	CREATE(.flags = GMM_RCACHE_EXCLUSIVE, .max_merged = 8 * PAGE);
	race();
	EXPECT_EQ(0, (int)live);
	EXPECT_EQ(0, (int)overlaps);
}

static int register_with_cuda(void *arg, struct gmm_registration *r)
{
	return CU_RESULT(cuMemHostRegister_v2, r->addr, r->bytes, 0) ? -EIO : 0;
}

static void unregister_with_cuda(void *arg, const struct gmm_registration *r)
{
	CU(cuMemHostUnregister, r->addr);
}

int cuInit(unsigned int flags);
int cuMemcpyDtoH_v2(void *dst, const void *src, size_t size);
int cuMemcpyHtoD_v2(void *dst, const void *src, size_t size);

TEST_F(rcache, cuda_is_a_client_like_any_other)
{
	const size_t size = 16 * PAGE;
	void *context, *device;

	if (!driver_symbol("cuInit") || CU_RESULT(cuInit, 0))
		SKIP(return, "needs the driver");
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuMemAlloc_v2, &device, size);
	OK(gmm_rcache_create(GMM_OPTS(gmm_rcache_opts, .reg = register_with_cuda,
				      .dereg = unregister_with_cuda, .flags = GMM_RCACHE_EXCLUSIVE),
			     &cache));
	for (uint32_t pattern = 0; pattern < 20; pattern++) {
		const struct gmm_registration *r;

		pattern_set(pattern % 2 ? base : map(base, size), size, pattern);
		r = get(0, size, 0);
		CU(cuMemcpyHtoD_v2, device, base, size);
		gmm_rcache_put(cache, r);
		CU(cuMemcpyDtoH_v2, base + 2 * size, device, size);
		EXPECT_TRUE(pattern_is(base + 2 * size, size, pattern));
	}
	EXPECT_EQ(info().module_abi ? 10 : 20, info().misses);
	OK(gmm_rcache_flush(cache));
	CU(cuMemFree_v2, device);
	CU(cuDevicePrimaryCtxRelease_v2, 0);
}

TEST_HARNESS_MAIN
