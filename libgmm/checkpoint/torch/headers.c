// SPDX-License-Identifier: MIT
/*
 * Both containers put a small header in front of each storage. Reading those one after another
 * would cost a round trip for each tensor, so neighbours share a read and the reads overlap.
 */
#include <string.h>

#include "checkpoint/torch/torch_file.h"
#include "core/workers.h"

/* Reading this much more is cheaper than another read. */
#define WARM_GAP (4 * KIB)
#define COLD_GAP (256 * KIB)
#define READ_MAX MIB
#define THREADS_MAX 32

struct header_reads {
	struct source *source;
	struct torch_header *headers;
	size_t size;
	VEC(size_t) firsts; /* the first header of each read, and then the count */
};

static int read_run(void *arg, size_t index)
{
	const struct header_reads *reads = arg;
	struct torch_header *first = &reads->headers[reads->firsts.at[index]];
	struct torch_header *end = &reads->headers[reads->firsts.at[index + 1]];
	const size_t size = end[-1].offset + reads->size - first->offset;
	char *bytes = malloc(size);
	int ret = bytes ? source_read(reads->source, bytes, size, first->offset) : no_memory();

	for (struct torch_header *header = first; header < end && !ret; header++)
		memcpy(header->bytes, bytes + (header->offset - first->offset), reads->size);
	free(bytes);
	return ret;
}

static int plan_runs(struct header_reads *reads, size_t count, uint64_t gap)
{
	const struct torch_header *headers = reads->headers;

	for (size_t i = 0, first = 0; i < count; i++) {
		if (i && headers[i].offset - headers[i - 1].offset <= gap &&
		    headers[i].offset - headers[first].offset <= READ_MAX)
			continue;
		first = i;
		if (vec_push(&reads->firsts, first))
			return -ENOMEM;
	}
	return vec_push(&reads->firsts, count);
}

int torch_read_headers(struct source *source, struct torch_header *headers, size_t count,
		       size_t size)
{
	struct header_reads reads = { source, headers, size };
	struct workers *workers;
	size_t threads = 1;
	bool warm;
	int ret;

	if (!count)
		return 0;
	qsort(headers, count, sizeof(*headers), by_first_u64);
	if (source->size < size || headers[count - 1].offset > source->size - size)
		return fail(-EBADMSG, "a storage starts past its end; download or save it again");

	warm = source->ops->probe(source, 0, source->size) == RESIDENCY_WARM;
	ret = plan_runs(&reads, count, warm ? WARM_GAP : COLD_GAP);
	if (!ret && !warm && !source->sequential)
		threads =
			min_u64(min_u64(source->queue_depth, THREADS_MAX), reads.firsts.count - 1);
	if (!ret)
		ret = workers_create(max_u64(threads, 1), &workers);
	if (!ret) {
		ret = workers_run(workers, reads.firsts.count - 1, read_run, &reads);
		workers_destroy(workers);
	}
	free(reads.firsts.at);
	return ret;
}
