/* SPDX-License-Identifier: MIT */
/* The members of struct device_ops that concern queues. */
#ifndef DEVICE_CUDA_QUEUE_H
#define DEVICE_CUDA_QUEUE_H

#include "device/device.h"

int cuda_queue_create(struct device *device, struct queue **out);
void cuda_queue_destroy(struct queue *queue);
int cuda_queue_adopt(struct queue *queue, void *native);
void *cuda_queue_share(struct queue *queue);
void cuda_queue_unshare(struct queue *queue);
int cuda_queue_ready(struct queue *queue);
int cuda_queue_trap(struct queue *queue);
int cuda_queue_untrap(struct queue *queue);
int cuda_prepare(struct device *device, struct batch *batch, struct queue *queue);
void cuda_unprepare(struct device *device, struct batch *batch);
int cuda_submit(struct queue *queue, struct batch *batch, uint64_t *ticket);
uint64_t cuda_mark(struct queue *queue);
int cuda_follow(struct queue *queue, struct queue *leader, uint64_t ticket);
int cuda_poll(struct queue *queue, uint64_t ticket);
int cuda_wait(struct queue *queue, uint64_t ticket);

#endif /* DEVICE_CUDA_QUEUE_H */
