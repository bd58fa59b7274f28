// SPDX-License-Identifier: MIT
/* One timed load, attach, save, sleep or wake, for io_race.py. It prints "ready", then the time. */
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include <libgmm/shared.h>

#include "double.h"
#include "io.h"

#define NAME_FORMAT "layer.%05zu"
#define NAME_SIZE 32

static struct gmm *gmm;
static struct gmm_stream *stream;

/* No two of 2^32 words are the same. io_peers.py has the formula too. */
static uint32_t word_at(uint64_t index)
{
	return (uint32_t)index * 2654435761u;
}

void fill_words(uint32_t *words, uint64_t first, uint64_t count)
{
	for (uint64_t i = 0; i < count; i++)
		words[i] = word_at(first + i);
}

void check_words(const uint32_t *words, uint64_t first, uint64_t count)
{
	uint32_t differences = 0;

	for (uint64_t i = 0; i < count; i++)
		differences |= words[i] ^ word_at(first + i);
	need(!differences, "the bytes are wrong");
}

double start(void)
{
	puts("ready");
	fflush(stdout);
	getchar();
	return now();
}

static uint32_t place_of(const struct job *job)
{
	return job->options & DEVICE ? GMM_DEVICE : GMM_HOST;
}

static void open_context(const struct job *job)
{
	const char *device = job->options & DEVICE ? "cuda" : "host";

	need(!gmm_open(GMM_OPTS(gmm_opts, .device = device), &gmm), "open");
	need(!gmm_stream_create(gmm, NULL, &stream), "stream");
}

static struct gmm_tensor new_tensor(const struct job *job, uint32_t place)
{
	struct gmm_tensor tensor;

	need(!gmm_tensor_alloc(gmm, GMM_F32, 1, &job->words,
			       GMM_OPTS(gmm_alloc_opts, .place = place), &tensor),
	     "alloc");
	return tensor;
}

static void *address_of(const struct gmm_tensor *tensor)
{
	void *base;

	need(!gmm_address(gmm, tensor->id, &base), "address");
	return (char *)base + tensor->offset;
}

static void copy(const struct gmm_tensor *dst, const struct gmm_tensor *src)
{
	need(!gmm_copy(stream, dst, src) && !gmm_stream_sync(stream), "copy");
}

static void check_checksums(const struct job *job)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	struct gmm_checkpoint *checkpoint;

	need(!gmm_checkpoint_open(job->path, &checkpoint), "open the checkpoint");
	need(!gmm_checkpoint_entry(checkpoint, 0, &entry) && (entry.flags & GMM_ENTRY_CHECKSUMS),
	     "the file has no checksums");
	gmm_checkpoint_close(checkpoint);
}

static void check_list(const struct job *job, const struct gmm_list *list)
{
	struct gmm_tensor bounce = new_tensor(job, GMM_HOST);
	char name[NAME_SIZE];

	need(list->count == job->tensors, "tensors are missing");
	for (size_t i = 0; i < list->count; i++) {
		snprintf(name, sizeof(name), NAME_FORMAT, i);
		need(strcmp(list->names[i], name) == 0, "a name is wrong");
		copy(&bounce, &list->tensors[i]);
		check_words(address_of(&bounce), i * job->words, job->words);
	}
	check_checksums(job);
}

static struct gmm_list *load_list(const struct job *job, struct gmm_arena *arena)
{
	uint32_t flags = (job->options & DIRECT ? GMM_LOAD_DIRECT : 0) |
			 (job->options & MAP ? GMM_LOAD_MAP : 0);
	struct gmm_list *list;

	need(!gmm_load(gmm, job->path,
		       GMM_OPTS(gmm_load_opts, .place = arena ? GMM_DEVICE : place_of(job),
				.flags = flags, .arena = arena),
		       &list),
	     "load");
	return list;
}

static double load(const struct job *job)
{
	struct gmm_list *list;
	double ns;

	open_context(job);
	ns = start();
	list = load_list(job, NULL);
	ns = now() - ns;
	if (job->options & CHECK)
		check_list(job, list);
	gmm_list_release(list);
	return ns;
}

static uint64_t copies_so_far(void)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
	typeof(cuda_double_stats) *read_stats = driver ? dlsym(driver, "cuda_double_stats") : NULL;
	struct cuda_double_stats stats;

	need(read_stats != NULL, "the driver is not the test double");
	read_stats(&stats);
	dlclose(driver);
	return stats.pinned_copies + stats.pageable_copies;
}

/* Returns the number of copy calls in a load, instead of a time. */
static double count_copies(const struct job *job)
{
	struct gmm_list *list;
	uint64_t copies;

	open_context(job);
	start();
	copies = copies_so_far();
	list = load_list(job, NULL);
	copies = copies_so_far() - copies;
	check_list(job, list);
	gmm_list_release(list);
	return copies;
}

static void touch_pages(const struct job *job, const struct gmm_list *list)
{
	size_t bytes = job->words * sizeof(uint32_t), page = sysconf(_SC_PAGESIZE);

	for (size_t i = 0; i < list->count; i++) {
		const volatile char *data = address_of(&list->tensors[i]);

		for (size_t at = 0; at < bytes; at += page)
			(void)data[at];
		(void)data[bytes - 1];
	}
}

static double attach(const struct job *job)
{
	uint32_t flags = GMM_SHARED_REQUIRE | (job->options & DEVICE ? GMM_SHARED_DEVICE : 0);
	struct gmm_shared_info info = { .size = sizeof(info) };
	struct gmm_list *list;
	double ns;

	open_context(job);
	ns = start();
	need(!gmm_shared_load(gmm, job->path, NULL, GMM_OPTS(gmm_shared_opts, .flags = flags),
			      &list),
	     "attach");
	if (job->options & TOUCH)
		touch_pages(job, list);
	ns = now() - ns;

	need(!gmm_shared_query(list, &info), "query");
	need(info.outcome == GMM_SHARED_HIT || (job->options & ADD), "the cache missed");
	if (job->options & CHECK)
		check_list(job, list);
	gmm_list_release(list);
	return ns;
}

static double save(const struct job *job)
{
	struct gmm_tensor bounce, *tensors = calloc(job->tensors, sizeof(*tensors));
	const char **names = calloc(job->tensors, sizeof(*names));
	char(*text)[NAME_SIZE] = calloc(job->tensors, sizeof(*text));
	uint32_t flags = job->options & DURABLE ? 0 : GMM_SAVE_NO_SYNC;
	double ns;

	need(tensors && names && text, "out of memory");
	open_context(job);
	bounce = new_tensor(job, GMM_HOST);
	for (size_t i = 0; i < job->tensors; i++) {
		snprintf(text[i], NAME_SIZE, NAME_FORMAT, i);
		names[i] = text[i];
		tensors[i] = new_tensor(job, place_of(job));
		fill_words(address_of(job->options & DEVICE ? &bounce : &tensors[i]),
			   i * job->words, job->words);
		if (job->options & DEVICE)
			copy(&tensors[i], &bounce);
	}

	ns = start();
	need(!gmm_save(gmm, job->path, &(struct gmm_list){ job->tensors, tensors, names },
		       GMM_OPTS(gmm_save_opts, .flags = flags)),
	     "save");
	ns = now() - ns;
	if (job->options & CHECK)
		check_checksums(job);
	free(text);
	free(names);
	free(tensors);
	return ns;
}

/* Loads into an arena, and times the wake or the second sleep. */
static double sleep_cycle(const struct job *job, bool time_wake)
{
	struct gmm_arena_info info = { .size = sizeof(info) };
	struct gmm_arena *arena;
	struct gmm_list *list;
	double waking, sleeping;

	open_context(job);
	need(!gmm_arena_create(gmm, NULL, &arena), "arena");
	list = load_list(job, arena);
	need(!gmm_arena_sleep(arena, NULL), "sleep");
	waking = time_wake ? start() : now();
	need(!gmm_arena_wake(arena), "wake");
	waking = now() - waking;

	sleeping = time_wake ? now() : start();
	need(!gmm_arena_sleep(arena, NULL), "sleep");
	sleeping = now() - sleeping;
	need(!gmm_arena_query(arena, &info) && !info.copied && !info.mapped,
	     "the second sleep has copied, or has kept memory");
	if (job->options & CHECK) {
		need(!gmm_arena_wake(arena), "wake");
		check_list(job, list);
	}
	gmm_list_release(list);
	return time_wake ? waking : sleeping;
}

static double wake(const struct job *job)
{
	return sleep_cycle(job, true);
}

static double sleep_again(const struct job *job)
{
	return sleep_cycle(job, false);
}

static const struct {
	const char *name;
	double (*run)(const struct job *job);
} modes[] = {
	{ "load", load },	   { "copies", count_copies },	  { "attach", attach },
	{ "save", save },	   { "read", bare_read },	  { "write", bare_write },
	{ "upload", bare_upload }, { "download", bare_download }, { "copy", bare_copy },
	{ "wake", wake },	   { "sleep", sleep_again },
};

static unsigned int option_named(const char *name)
{
	/* In the order of enum job_option. */
	static const char *const names[] = { "check", "device", "durable", "direct", "keep",
					     "touch", "add",	"map",	   "hash" };

	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		if (strcmp(name, names[i]) == 0)
			return 1u << i;
	need(false, "no such option");
	return 0;
}

int main(int argc, char **argv)
{
	for (size_t i = 0; argc >= 5 && i < sizeof(modes) / sizeof(*modes); i++) {
		struct job job = { argv[1], strtoul(argv[2], NULL, 10), strtol(argv[3], NULL, 10) };

		if (strcmp(argv[4], modes[i].name) != 0 || !job.tensors || job.words <= 0)
			continue;
		for (int arg = 5; arg < argc; arg++)
			job.options |= option_named(argv[arg]);
		printf("%.9f\n", modes[i].run(&job) / (modes[i].run == count_copies ? 1 : 1e9));
		if (gmm)
			gmm_close(gmm);
		return 0;
	}
	fputs("usage: io PATH TENSORS WORDS MODE [OPTION]...\n", stderr);
	return 2;
}
