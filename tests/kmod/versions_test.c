// SPDX-License-Identifier: GPL-2.0
/*
 * libgmm and gmmstat with a module of another release. This program stands between the library and
 * the real module, in front of ioctl() and mmap(), and makes one look newer to the other.
 */
#undef _FORTIFY_SOURCE
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <libgmm.h>

#include "gmmstat.h"
#include "harness.h"

#define GROWTH 24

/**
 * struct skew - how the two differ
 * @amend: Changes the module's description of itself
 * @unknown_ioctl: One that the module does not have
 * @longer_structs: The library's have grown
 * @new_field: What it has put in the new part
 * @longer_header: Bytes that the table's header has gained
 * @new_values: The module returns flags and a verdict that the library does not know
 */
static struct skew {
	void (*amend)(struct gmm_ioc_info *info);
	unsigned long unknown_ioctl;
	bool longer_structs;
	char new_field;
	size_t longer_header;
	bool new_values;
} skew;

static int device = -2;
static uint32_t offered_abi;

static int call_with_longer_struct(int fd, unsigned long number, uint32_t *cmd)
{
	uint32_t longer[64] = {}, size = *cmd;
	int ret;

	memcpy(longer, cmd, size);
	longer[0] += GROWTH;
	((char *)longer)[size] = skew.new_field;
	ret = (int)syscall(SYS_ioctl, fd, number, longer);
	memcpy(cmd + 1, longer + 1, size - sizeof(size));
	return ret;
}

static void amend_reply(unsigned long number, void *cmd)
{
	struct gmm_ioc_revalidate *revalidate = cmd;
	struct gmm_ioc_track *track = cmd;
	struct gmm_ioc_info *info = cmd;

	if (number == GMM_IOC_INFO) {
		info->table_size += skew.longer_header;
		info->ring_offset += skew.longer_header;
		info->slots_offset += skew.longer_header;
		if (skew.amend)
			skew.amend(info);
	} else if (number == GMM_IOC_TRACK && skew.new_values) {
		track->range_flags |= ~0U << 3;
	} else if (number == GMM_IOC_REVALIDATE && skew.new_values &&
		   revalidate->verdict == GMM_VERDICT_REPLACED) {
		revalidate->verdict = UINT32_MAX;
	}
}

int ioctl(int fd, unsigned long number, ...)
{
	va_list args;
	void *cmd;
	int ret;

	va_start(args, number);
	cmd = va_arg(args, void *);
	va_end(args);
	if (_IOC_TYPE(number) != GMM_IOC_TYPE)
		return (int)syscall(SYS_ioctl, fd, number, cmd);

	device = fd;
	if (number == GMM_IOC_INFO)
		offered_abi = ((struct gmm_ioc_info *)cmd)->abi;
	if (number == skew.unknown_ioctl)
		number = _IO(GMM_IOC_TYPE, 0xff);
	ret = skew.longer_structs ? call_with_longer_struct(fd, number, cmd) :
				    (int)syscall(SYS_ioctl, fd, number, cmd);
	if (!ret)
		amend_reply(number, cmd);
	return ret;
}

static char *real_mmap(void *addr, size_t size, int prot, int flags, int fd, off_t offset)
{
	return (char *)syscall(SYS_mmap, addr, size, prot, flags, fd, offset);
}

/* A longer header is the real first page, then junk, then the rest of the real table. */
void *mmap(void *addr, size_t size, int prot, int flags, int fd, off_t offset)
{
	const int move = MREMAP_MAYMOVE | MREMAP_FIXED;
	size_t extra = fd == device ? skew.longer_header : 0, rest = size - extra - PAGE;
	char *real = real_mmap(addr, size - extra, prot, flags, fd, offset), *table;

	if (!extra)
		return real;
	table = real_mmap(NULL, size, PROT_RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memset(table + PAGE, 0xa5, extra);
	MUST(mremap(real, PAGE, PAGE, move, table) != MAP_FAILED);
	MUST(mremap(real + PAGE, rest, rest, move, table + PAGE + extra) != MAP_FAILED);
	return table;
}

static int open_library(uint32_t flags, struct gmm **gmm)
{
	return gmm_open(GMM_OPTS(gmm_opts, .device = "host", .threads = 1, .flags = flags), gmm);
}

static gmm_id adopt(struct gmm *gmm, char *page, const char *label)
{
	gmm_id id;

	MUST(!gmm_adopt(gmm, page, PAGE, GMM_OPTS(gmm_adopt_opts, .label = label), &id));
	return id;
}

static uint32_t abi_in_use(struct gmm *gmm)
{
	struct gmm_info info = { .size = sizeof(info) };

	MUST(!gmm_query(gmm, &info));
	return info.module_abi;
}

static void expect_all_to_work(struct __test_metadata *_metadata)
{
	char *kept = map_shared(NULL, PAGE, make_memfd(PAGE));
	char *discarded = map_private(NULL, PAGE), *unmapped = map_private(NULL, PAGE);
	struct gmm *gmm;
	gmm_id ids[3];

	ASSERT_EQ(0, open_library(GMM_OPEN_REQUIRE_MODULE, &gmm));
	EXPECT_EQ(GMM_ABI_VERSION, offered_abi);
	EXPECT_EQ(GMM_ABI_VERSION, abi_in_use(gmm));
	ids[0] = adopt(gmm, kept, "kept");
	ids[1] = adopt(gmm, discarded, "discarded");
	ids[2] = adopt(gmm, unmapped, "unmapped");
	EXPECT_EQ(3 * PAGE, vm_pin());

	MUST(!madvise(kept, PAGE, MADV_DONTNEED) && !madvise(discarded, PAGE, MADV_DONTNEED));
	map_private(unmapped, PAGE);
	/* With no call from here, only the ring can have told the library of the discard. */
	EXPECT_TRUE(EVENTUALLY(vm_pin() == PAGE));
	EXPECT_EQ(0, gmm_check(gmm, ids[0]));
	EXPECT_EQ(-ESTALE, gmm_check(gmm, ids[1]));
	EXPECT_EQ(-ESTALE, gmm_check(gmm, ids[2]));

	EXPECT_EQ(0, gmm_check(gmm, adopt(gmm, kept, "renamed")));
	EXPECT_EQ(0, gmm_free(gmm, ids[0]));
	gmm_close(gmm);
	EXPECT_EQ(0, vm_pin());
}

static void expect_to_go_without(struct __test_metadata *_metadata, const char *why)
{
	struct gmm *gmm;

	ASSERT_EQ(-ENODEV, open_library(GMM_OPEN_REQUIRE_MODULE, &gmm));
	EXPECT_NE(NULL, strstr(gmm_last_error(), why)) TH_LOG("%s", gmm_last_error());
	ASSERT_EQ(0, open_library(0, &gmm));
	EXPECT_EQ(0, abi_in_use(gmm));
	EXPECT_EQ(0, gmm_check(gmm, adopt(gmm, map_private(NULL, PAGE), NULL)));
	EXPECT_EQ(0, vm_pin());
	gmm_close(gmm);
}

TEST(the_module_is_of_this_release)
{
	char version[32] = "";
	FILE *file;

	NEED_GUEST();
	file = fopen("/sys/module/gmm/version", "re");
	ASSERT_TRUE(file && fscanf(file, "%31s", version) == 1);
	EXPECT_STREQ(gmm_version(), version);
}

TEST(a_newer_module_serves_the_library)
{
	skew = (struct skew){ .longer_header = 2 * PAGE, .new_values = true };
	expect_all_to_work(_metadata);
}

TEST(a_newer_library_is_served_by_the_module)
{
	skew = (struct skew){ .longer_structs = true, .unknown_ioctl = GMM_IOC_RELABEL };
	expect_all_to_work(_metadata);
}

TEST(a_module_that_refuses_the_handshake_is_not_used)
{
	skew = (struct skew){ .longer_structs = true, .new_field = 1 };
	expect_to_go_without(_metadata, strerror(E2BIG));
	skew = (struct skew){ .unknown_ioctl = GMM_IOC_INFO };
	expect_to_go_without(_metadata, "does not answer as gmm.ko does");
}

static void next_abi(struct gmm_ioc_info *info)
{
	info->abi++;
}

static void previous_abi(struct gmm_ioc_info *info)
{
	info->abi--;
}

TEST(a_module_of_another_abi_is_not_used)
{
	skew.amend = next_abi;
	expect_to_go_without(_metadata, "gmm.ko has ABI 2 and libgmm needs 1; upgrade libgmm");
	skew.amend = previous_abi;
	expect_to_go_without(_metadata, "gmm.ko has ABI 0 and libgmm needs 1; upgrade gmm.ko");
}

static void no_ring(struct gmm_ioc_info *info)
{
	info->ring_entries = 0;
}

static void too_many_slots(struct gmm_ioc_info *info)
{
	info->max_ranges++;
}

TEST(a_table_that_makes_no_sense_is_not_used)
{
	skew.amend = no_ring;
	expect_to_go_without(_metadata, "cannot hold");
	skew.amend = too_many_slots;
	expect_to_go_without(_metadata, "cannot hold");
}

/* For the programs that this one starts. */
static bool preload_newer_family(void)
{
	char self[PATH_MAX] = "", path[PATH_MAX + 32];

	MUST(readlink("/proc/self/exe", self, sizeof(self) - 1) > 0);
	snprintf(path, sizeof(path), "%s/../preload/newer_family.so", dirname(self));
	return !access(path, R_OK) && !setenv("LD_PRELOAD", path, 1);
}

TEST(gmmstat_skips_what_it_does_not_know)
{
	char *page = map_private(NULL, PAGE);
	struct client c = client_open();
	json_t *sample, *range, *event;
	struct gmmstat follower;

	if (!preload_newer_family())
		SKIP(return, "needs the build's newer_family.so");
	client_pin(&c, page, PAGE);
	sample = gmmstat_json(0, ARGS("--json", pid_option(getpid())));
	EXPECT_EQ(PAGE, number(process_in(sample, getpid()), "pinned_bytes"));
	range = json_array_get(json_object_get(sample, "ranges"), 0);
	EXPECT_STREQ("unknown", string(range, "state"));
	EXPECT_STREQ("test", string(range, "label"));
	EXPECT_TRUE(json_is_true(json_object_get(range, "pinned")));
	EXPECT_TRUE(json_is_false(json_object_get(range, "shared")));

	follower = gmmstat_start(0, ARGS("--events", "--json", pid_option(getpid())));
	ASSERT_NE(NULL, strstr(gmmstat_line(follower), "following"));
	ASSERT_EQ(0, munmap(page, PAGE));
	event = json_loads(gmmstat_line(follower), 0, NULL);
	EXPECT_STREQ("unknown", string(event, "cause"));
	EXPECT_STREQ("test", string(event, "label"));
	fclose(follower.out);
	EXPECT_EQ(0, wait_for(follower.pid));
}

TEST_HARNESS_MAIN
