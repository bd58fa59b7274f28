// SPDX-License-Identifier: MIT
/*
 * Makes stores through a mapping of a source file visible to the shared cache.
 * Where io_write_protect() cannot do that, the contents are compared, by their checksum.
 */
#include <fcntl.h>
#include <unistd.h>

#include "core/workers.h"
#include "io/io.h"
#include "shared/shared.h"

#define SUM_STEP (4 * MIB)
#define SUM_PIECE (32 * KIB)

bool shared_write_protect(const struct gmm_checkpoint *checkpoint)
{
	int fd = io_open(AT_FDCWD, checkpoint->path);
	bool all = fd >= 0 && io_write_protect(fd);

	if (fd >= 0)
		close(fd);
	for (size_t i = 0; all && i < checkpoint->nr_shards; i++)
		all = io_write_protect(source_as_file(checkpoint->shards[i].source)->fd);
	return all;
}

struct file_sum {
	int fd;
	uint64_t size;
	_Atomic uint64_t sum;
};

static int sum_step(void *arg, size_t step)
{
	struct file_sum *file = arg;
	uint64_t end = min_u64((step + 1) * SUM_STEP, file->size), sum = step;
	char piece[SUM_PIECE];

	for (uint64_t at = step * SUM_STEP; at < end; at += SUM_PIECE) {
		size_t size = min_u64(SUM_PIECE, end - at);
		int ret = io_read(file->fd, piece, size, at);

		if (ret)
			return ret;
		sum = checksum((uint64_t[]){ sum, checksum(piece, size) }, 2 * sizeof(sum));
	}
	file->sum += sum;
	return 0;
}

int shared_sum_file(struct workers *workers, const char *path, uint64_t size, uint64_t *sum)
{
	struct file_sum file = { io_open(AT_FDCWD, path), size };
	int ret;

	if (file.fd < 0)
		return fail_errno("open");
	ret = workers_run(workers, div_up(size, SUM_STEP), sum_step, &file);
	close(file.fd);
	*sum = checksum((uint64_t[]){ *sum, file.sum }, 2 * sizeof(*sum));
	return ret;
}
