// SPDX-License-Identifier: GPL-2.0
/*
 * store_client INDEX: verifies a sharded checkpoint through a store, and lets its callbacks fail.
 */
#undef NDEBUG
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include <libgmm.h>

#define DEPTH 3

static atomic_int open_files, reading, most_reading;
static int read_result;

static int open_file(void *arg, const char *path, void **file, uint64_t *bytes)
{
	int fd = open(path, O_RDONLY);

	if (fd < 0)
		return -errno;
	open_files++;
	*file = (void *)(intptr_t)fd;
	*bytes = lseek(fd, 0, SEEK_END);
	return 0;
}

static int read_file(void *arg, void *file, void *buf, size_t size, uint64_t offset)
{
	const int now = ++reading;

	assert(now <= DEPTH);
	if (now > 1)
		most_reading = now;
	usleep(20000);
	assert(pread((intptr_t)file, buf, size, offset) == (ssize_t)size);
	reading--;
	return read_result;
}

static void close_file(void *arg, void *file)
{
	close((intptr_t)file);
	open_files--;
}

static const char *describe(void *arg)
{
	return arg;
}

int main(int argc, char **argv)
{
	struct gmm_store store = { .size = sizeof(store), .arg = (void *)"my words" };
	struct gmm_checkpoint *checkpoint;
	struct gmm *gmm;

	assert(argc == 2 && !gmm_open(NULL, &gmm));
	assert(gmm_checkpoint_open_store(&store, argv[1], &checkpoint) == -EINVAL);
	store.open = open_file;
	store.read = read_file;
	store.close = close_file;
	store.describe = describe;
	store.depth = DEPTH;
	assert(gmm_checkpoint_open_store(&store, "/no/such/file", &checkpoint) == -ENOENT);

	assert(!gmm_checkpoint_open_store(&store, argv[1], &checkpoint));
	most_reading = 0;
	assert(!gmm_checkpoint_verify(gmm, checkpoint, NULL) && most_reading > 1);
	read_result = -ENOLINK;
	assert(gmm_checkpoint_verify(gmm, checkpoint, NULL) == -ENOLINK);
	assert(strstr(gmm_last_error(), ".safetensors: the store failed: my words"));
	read_result = 1;
	assert(gmm_checkpoint_verify(gmm, checkpoint, NULL) == -EIO);
	gmm_checkpoint_close(checkpoint);

	assert(gmm_checkpoint_open_store(&store, argv[1], &checkpoint) == -EIO);
	assert(!open_files);
	gmm_close(gmm);
	return 0;
}
