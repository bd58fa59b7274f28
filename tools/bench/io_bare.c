// SPDX-License-Identifier: MIT
/* The ceilings: what storage and the bus give without libgmm. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "core/checksum.h"
#include "io.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define BLOCK HUGE_PAGE
#define HASHED_CHUNK ((size_t)256 << 10)
#define MAX_THREADS 64
#define HASHING_WRITERS 16

struct transfer {
	int fd;
	bool writes;
	bool hashes;
	bool mapped; /* @memory maps the file */
	bool reuse; /* each thread has one block of @memory; else it mirrors the file */
	char *memory;
	const char *source; /* if set, a write copies and hashes each block from here */
	bool copies; /* from @source to @memory, with no file */
	uint64_t size;
	atomic_uint_fast64_t next;
	atomic_uint_fast64_t sum;
	atomic_uint threads;
};

static void need_call(bool ok, const char *call)
{
	if (ok)
		return;
	fprintf(stderr, "bench: %s: %s\n", call, strerror(errno));
	exit(EXIT_FAILURE);
}

static char *huge_pages(size_t size)
{
	char *base = mmap(NULL, size + 2 * HUGE_PAGE, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	need_call(base != MAP_FAILED, "mmap");
	madvise(base, size + 2 * HUGE_PAGE, MADV_HUGEPAGE);
	return base + -(uintptr_t)base % HUGE_PAGE;
}

/* Writes whole blocks, as O_DIRECT needs; a read is short only at the end of the file. */
static void move(const struct transfer *transfer, char *memory, size_t size, uint64_t at)
{
	ssize_t done = transfer->writes ? pwrite(transfer->fd, memory, size, at) :
					  pread(transfer->fd, memory, size, at);

	need_call(done >= 0, transfer->writes ? "pwrite" : "pread");
	need((size_t)done == size || at + done == transfer->size, "a transfer was cut short");
}

/* Each chunk is hashed while it is still in the CPU's cache. */
static void hash_block(struct transfer *transfer, char *block, uint64_t at)
{
	size_t size = MIN(BLOCK, transfer->size - at);

	/* Without it, as before Linux 5.14, the pages are faulted in. */
	if (transfer->mapped)
		madvise(block, size, MADV_POPULATE_READ);
	for (size_t done = 0; done < size; done += HASHED_CHUNK) {
		size_t chunk = MIN(HASHED_CHUNK, size - done);

		if (!transfer->mapped)
			move(transfer, block + done, chunk, at + done);
		transfer->sum ^= checksum(block + done, chunk);
	}
}

static void copy_block(struct transfer *transfer, char *block, uint64_t at)
{
	for (size_t done = 0; done < BLOCK; done += HASHED_CHUNK) {
		memcpy(block + done, transfer->source + at + done, HASHED_CHUNK);
		transfer->sum ^= checksum(block + done, HASHED_CHUNK);
	}
}

static void *move_blocks(void *arg)
{
	struct transfer *transfer = arg;
	size_t own = transfer->threads++ * BLOCK;
	uint64_t at;

	while ((at = atomic_fetch_add(&transfer->next, BLOCK)) < transfer->size) {
		char *block = transfer->memory + (transfer->reuse ? own : at);

		if (transfer->copies) {
			memcpy(block, transfer->source + at, MIN(BLOCK, transfer->size - at));
			continue;
		}
		if (transfer->source)
			copy_block(transfer, block, at);
		if (transfer->hashes)
			hash_block(transfer, block, at);
		else
			move(transfer, block, BLOCK, at);
	}
	return NULL;
}

/* A thread for each CPU; but direct I/O needs depth, however few they are. */
static int thread_count(const struct job *job)
{
	cpu_set_t cpus;

	if (job->options & DIRECT && job->options & HASH)
		return HASHING_WRITERS;
	if ((job->options & DIRECT) || sched_getaffinity(0, sizeof(cpus), &cpus))
		return MAX_THREADS;
	return MIN(CPU_COUNT(&cpus), MAX_THREADS);
}

static void run_threads(const struct job *job, struct transfer *transfer)
{
	pthread_t threads[MAX_THREADS];
	int count = thread_count(job);

	for (int i = 0; i < count; i++)
		need(!pthread_create(&threads[i], NULL, move_blocks, transfer), "pthread_create");
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
}

static int open_file(const struct job *job, int flags)
{
	int fd = open(job->path, flags | (job->options & DIRECT ? O_DIRECT : 0), 0600);

	need_call(fd >= 0, "open");
	return fd;
}

static char *ring(const struct job *job)
{
	size_t size = thread_count(job) * BLOCK;
	char *memory = huge_pages(size);

	fill_words((uint32_t *)memory, 0, size / sizeof(uint32_t));
	return memory;
}

double bare_read(const struct job *job)
{
	struct transfer transfer = {
		.fd = open_file(job, O_RDONLY),
		.hashes = job->options & HASH,
		.mapped = job->options & MAP,
		.reuse = !(job->options & (KEEP | MAP)),
	};
	double ns;

	transfer.size = lseek(transfer.fd, 0, SEEK_END);
	if (transfer.mapped)
		transfer.memory = mmap(NULL, transfer.size, PROT_READ, MAP_PRIVATE, transfer.fd, 0);
	else
		transfer.memory = transfer.reuse ? ring(job) : huge_pages(transfer.size);
	need_call(transfer.memory != MAP_FAILED, "mmap");
	ns = start();
	run_threads(job, &transfer);
	ns = now() - ns;
	if (!transfer.reuse && (job->options & CHECK))
		check_words((uint32_t *)(transfer.memory + transfer.size - job_bytes(job)), 0,
			    job_bytes(job) / sizeof(uint32_t));
	close(transfer.fd);
	return ns;
}

double bare_write(const struct job *job)
{
	struct transfer transfer = {
		.writes = true, .reuse = true, .memory = ring(job), .size = job_bytes(job)
	};
	double ns;

	if (job->options & HASH)
		transfer.source =
			memset(huge_pages(transfer.size + BLOCK), 1, transfer.size + BLOCK);
	ns = start();
	transfer.fd = open_file(job, O_WRONLY | O_CREAT | O_EXCL);
	need_call(!fallocate(transfer.fd, 0, 0, transfer.size) || errno == EOPNOTSUPP, "fallocate");
	run_threads(job, &transfer);
	need_call(!(job->options & DURABLE) || !fsync(transfer.fd), "fsync");
	need_call(!close(transfer.fd), "close");
	return now() - ns;
}

double bare_copy(const struct job *job)
{
	const uint64_t size = job_bytes(job);
	struct transfer transfer = { .copies = true, .size = size };
	char *source = huge_pages(size);
	double ns;

	fill_words((uint32_t *)source, 0, size / sizeof(uint32_t));
	transfer.source = source;
	ns = start();
	transfer.memory = huge_pages(size);
	run_threads(job, &transfer);
	ns = now() - ns;
	if (job->options & CHECK)
		check_words((uint32_t *)transfer.memory, 0, size / sizeof(uint32_t));
	return ns;
}

static void *driver_symbol(const char *name)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	void *symbol = driver ? dlsym(driver, name) : NULL;

	need(symbol != NULL, name);
	return symbol;
}

/* Typed by its arguments, so that this builds without the CUDA toolkit. */
#define DRIVER(name, types, ...) need(!((int(*) types)driver_symbol(name))(__VA_ARGS__), name)

struct pinned {
	void *host;
	uint64_t device;
	size_t size;
};

static void copy_up(const struct pinned *pinned)
{
	DRIVER("cuMemcpyHtoDAsync_v2", (uint64_t, void *, size_t, void *), pinned->device,
	       pinned->host, pinned->size, NULL);
	DRIVER("cuStreamSynchronize", (void *), NULL);
}

static void copy_down(const struct pinned *pinned)
{
	DRIVER("cuMemcpyDtoHAsync_v2", (void *, uint64_t, size_t, void *), pinned->host,
	       pinned->device, pinned->size, NULL);
	DRIVER("cuStreamSynchronize", (void *), NULL);
}

/* Leaves the model on the host and zeros on the device, with both directions warmed up. */
static struct pinned pin_model(const struct job *job)
{
	struct pinned pinned = { .size = job_bytes(job) };
	void *context;
	int gpu;

	DRIVER("cuInit", (unsigned int), 0);
	DRIVER("cuDeviceGet", (int *, int), &gpu, 0);
	DRIVER("cuDevicePrimaryCtxRetain", (void **, int), &context, gpu);
	DRIVER("cuCtxSetCurrent", (void *), context);
	DRIVER("cuMemHostAlloc", (void **, size_t, unsigned int), &pinned.host, pinned.size, 0);
	DRIVER("cuMemAlloc_v2", (uint64_t *, size_t), &pinned.device, pinned.size);
	memset(pinned.host, 0, pinned.size);
	copy_up(&pinned);
	copy_down(&pinned);
	fill_words(pinned.host, 0, pinned.size / sizeof(uint32_t));
	return pinned;
}

/* There and back, so that the bytes can be checked. One of the two directions is timed. */
static double round_trip(const struct job *job, bool time_up)
{
	struct pinned pinned = pin_model(job);
	double up, down;

	up = time_up ? start() : now();
	copy_up(&pinned);
	up = now() - up;
	memset(pinned.host, 0, pinned.size);

	down = time_up ? now() : start();
	copy_down(&pinned);
	down = now() - down;
	check_words(pinned.host, 0, pinned.size / sizeof(uint32_t));
	return time_up ? up : down;
}

double bare_upload(const struct job *job)
{
	return round_trip(job, true);
}

double bare_download(const struct job *job)
{
	return round_trip(job, false);
}
