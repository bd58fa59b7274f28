// SPDX-License-Identifier: GPL-2.0
/*
 * usage: turns [SCENARIO...]
 *
 * Fails each allocation of each scenario in turn, on the backend that GMM_DEVICE names. Once for each
 * chain of callers, all that follow it fail too, until the call returns. Prints TAP. If ALLOC_CALLS
 * names a file, that gets the return addresses of the calls that were failed.
 */
#include <dirent.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <ftw.h>
#include <search.h>
#include <stdio.h>
#include <sys/stat.h>

#include <zlib.h>

#include "scenario.h"
#include "wrap.h"

#define TIMEOUT 120
#define MOST_REPORTS 5
#define NEVER (~0UL)

extern const char __executable_start[];
extern const struct scenario *const __start_scenarios[], *const __stop_scenarios[];

/* The table of ids stays for the life of the process. */
extern void *id_chunks[];

static const char *device;
static FILE *calls;
static unsigned long digest;
static bool repeating, over;

void attempt_begin(void)
{
	/* So that a message from an earlier failure cannot pass for this call's. */
	gmm_parse_size("?", &(uint64_t){ 0 });
	shortage->armed = true;
}

bool attempt_failed(int ret, const char *file, int line)
{
	const char *message = gmm_last_error();

	shortage->armed = false;
	if (shortage->count >= shortage->nth && !over) {
		shortage->went_on = shortage->count > shortage->nth;
		shortage->lasting = false;
		over = true;
	}
	if (ret && (repeating || shortage->count < shortage->nth))
		errx(1, "%s:%d: with memory to spare it gave %d: %s", file, line, ret, message);
	if (ret && (ret != -ENOMEM || strstr(message, "damaged") ||
		    !(strstr(message, "memory") || strstr(message, "thread"))))
		errx(1, "%s:%d: it gave %d: %s", file, line, ret, message);
	repeating = ret;
	return ret;
}

static int digest_one(const char *path, const struct stat *st, int type, struct FTW *at)
{
	size_t size = 0;
	char *bytes = type == FTW_F ? read_file(path, &size) : NULL;
	unsigned long sum = crc32_z(0, (const Bytef *)path, strlen(path));

	digest += bytes ? crc32_z(sum, (const Bytef *)bytes, size) : sum;
	free(bytes);
	return 0;
}

unsigned long outputs_digest(void)
{
	digest = 0;
	CHECK(!nftw("out", digest_one, 8, FTW_PHYS));
	return digest;
}

static int remove_one(const char *path, const struct stat *st, int type, struct FTW *at)
{
	return at->level ? remove(path) : 0;
}

static void empty(const char *folder)
{
	CHECK(!nftw(folder, remove_one, 8, FTW_PHYS | FTW_DEPTH));
}

static size_t descriptors(void)
{
	DIR *dir = opendir("/proc/self/fd");
	size_t count = 0;

	CHECK(dir);
	for (struct dirent *entry; (entry = readdir(dir));) {
		char target[64] = "";

		/* The double keeps a ring and a pipe for its pins. */
		count += readlinkat(dirfd(dir), entry->d_name, target, sizeof(target) - 1) > 0 &&
			 !strstr(target, "io_uring") && !strstr(target, "pipe:");
	}
	closedir(dir);
	return count;
}

static void play(void (*job)(struct rig *rig), bool opens_its_own)
{
	size_t before = descriptors();
	struct rig rig = {};

	alarm(TIMEOUT);
	if (!opens_its_own)
		rig_open(&rig, GMM_OPTS(gmm_opts, .threads = 2));
	job(&rig);
	DO(rig_close(&rig));

	held.blocks -= !!id_chunks[0];
	if (held.blocks || held.mapped_bytes || held.threads)
		errx(1, "it leaks %ld blocks, %ld mapped bytes and %ld threads", held.blocks,
		     held.mapped_bytes, held.threads);
	CHECK(descriptors() == before);
	CHECK(!driver_leaked());
}

static bool survives(void (*job)(struct rig *rig), bool opens_its_own, unsigned long nth,
		     bool lasting)
{
	pid_t child;
	int status;

	empty("out");
	*shortage = (struct shortage){ .nth = nth, .lasting = lasting };
	fflush(NULL);
	child = fork();
	if (!child) {
		play(job, opens_its_own);
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child);
	if (WIFSIGNALED(status))
		warnx("it was killed: %s", strsignal(WTERMSIG(status)));
	return !status;
}

/* As addr2line wants them. */
static void print_frames(FILE *to, char between)
{
	for (int i = 0; to && i < shortage->depth; i++) {
		Dl_info info;

		if (dladdr(shortage->frames[i], &info) && info.dli_fbase == __executable_start)
			fprintf(to, "%c%tx", between,
				(char *)shortage->frames[i] - __executable_start);
	}
}

static int by_value(const void *a, const void *b)
{
	return (a > b) - (a < b);
}

/* Whether no earlier run has failed an allocation under these same callers. */
static bool is_new_place(void)
{
	static void *seen;
	unsigned long sum = crc32_z(0, (const Bytef *)shortage->frames, sizeof(shortage->frames));

	return !tfind((void *)sum, &seen, by_value) && tsearch((void *)sum, &seen, by_value);
}

/* Returns false, and says why, unless it leaves the @expected outputs. */
static bool withstands(const struct scenario *s, unsigned long nth, bool lasting,
		       unsigned long expected)
{
	if (survives(s->run, s->flags & OPENS_ITS_OWN, nth, lasting)) {
		if (outputs_digest() == expected)
			return true;
		warnx("it left other files, or other bytes in them");
	}
	printf("# after allocation %lu%s, under", nth, lasting ? " and the next" : "");
	print_frames(stdout, ' ');
	printf("\n");
	return false;
}

/* Gives how many allocations were failed, or 0 if that went wrong. */
static unsigned long fail_in_turn(const struct scenario *s)
{
	unsigned long expected, reports = 0;

	empty("in");
	if ((s->prepare && !survives(s->prepare, false, NEVER, false)) ||
	    !survives(s->run, s->flags & OPENS_ITS_OWN, NEVER, false))
		return 0;
	expected = outputs_digest();

	for (unsigned long nth = 1; reports < MOST_REPORTS; nth++) {
		if (!withstands(s, nth, false, expected)) {
			reports++;
		} else if (shortage->count < nth) {
			return reports ? 0 : nth - 1;
		} else if (is_new_place()) {
			print_frames(calls, '\n');
			reports += shortage->went_on && !withstands(s, nth, true, expected);
		}
	}
	return 0;
}

static bool is_chosen(const struct scenario *s, char **names)
{
	if (s->flags & (strcmp(device, "host") ? HOST_ONLY : CUDA_ONLY))
		return false;
	for (char **name = names; *name; name++)
		if (!strcmp(*name, s->name))
			return true;
	return !*names;
}

int main(int argc, char **argv)
{
	unsigned int number = 0, failures = 0;

	device = getenv("GMM_DEVICE");
	if (!device)
		errx(2, "set GMM_DEVICE to host or cuda");
	if (getenv("ALLOC_CALLS"))
		CHECK((calls = fopen(getenv("ALLOC_CALLS"), "ae")));
	shortage = mmap(NULL, sizeof(*shortage), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
			-1, 0);
	CHECK(shortage != MAP_FAILED);
	CHECK(!chdir(scratch("")) && !mkdir("in", 0700) && !mkdir("out", 0700));
	setenv("TMPDIR", "out", 1);
	/* Its first call loads the unwinder. */
	backtrace(shortage->frames, 1);

	for (const struct scenario *const *s = __start_scenarios; s < __stop_scenarios; s++) {
		unsigned long count;

		if (!is_chosen(*s, argv + 1))
			continue;
		count = fail_in_turn(*s);
		failures += !count;
		printf("%sok %u %s on %s\n", count ? "" : "not ", ++number, (*s)->name, device);
		if (count)
			printf("# %lu allocations failed in turn\n", count);
	}
	empty(".");
	scratch_remove();
	return failures || !number;
}
