// SPDX-License-Identifier: MIT
#include "io/transfer.h"

int transfer_submit(struct transfer *transfer, struct queue *queue)
{
	int ret;

	if (!transfer->commands.count)
		return 0;
	transfer->batch = (struct batch){ transfer->commands.at, transfer->commands.count };
	ret = device_prepare(queue->device, &transfer->batch, queue);
	if (!ret)
		ret = queue->device->queues->submit(queue, &transfer->batch, &transfer->ticket);
	/* A mark here keeps the wait for this transfer from covering later ones too. */
	if (!ret)
		transfer->ticket = queue->device->queues->record(queue);
	return ret;
}

int transfer_wait(struct transfer *transfer, struct queue *queue)
{
	int ret = transfer->ticket ? queue->device->queues->wait(queue, transfer->ticket) : 0;

	if (queue)
		device_unprepare(queue->device, &transfer->batch);
	transfer->ticket = transfer->commands.count = 0;
	return ret;
}

int transfer_alloc_staging(struct gmm *gmm, enum gmm_place place, size_t size, size_t extra,
			   size_t *workers, struct block **out)
{
	int ret;

	while ((ret = alloc_block(gmm, place, *workers * size + extra, out)) == -ENOMEM &&
	       *workers > 1)
		*workers /= 2;
	if (ret)
		error_prefix("cannot allocate %zu bytes of %s memory to stage the copies",
			     size + extra, place == GMM_HOST ? "host" : "device");
	return ret;
}
