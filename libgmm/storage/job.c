// SPDX-License-Identifier: MIT
#include <string.h>

#include "storage/flight.h"
#include "storage/stash.h"

int job_create(struct gmm *gmm, struct queue *queue, struct job **out)
{
	struct job *job = calloc(1, sizeof(*job));

	if (!job)
		return no_memory();
	job->gmm = gmm;
	job->queue = queue;
	job->refs = 1;
	*out = job;
	return 0;
}

void job_stamp(struct job *job, struct fence fence)
{
	size_t kept = 0;

	for (size_t i = 0; i < job->held.count; i++) {
		if (storage_stamp(job->held.at[i], fence))
			storage_put(job->held.at[i]);
		else
			job->held.at[kept++] = job->held.at[i];
	}
	job->held.count = kept;
}

void job_put(struct job *job)
{
	if (!job || --job->refs)
		return;
	device_unprepare(job->gmm->device, &job->batch);
	for (size_t i = 0; i < job->registrations.count; i++)
		registration_put(job->gmm->regions, job->registrations.at[i]);
	for (size_t i = 0; i < job->held.count; i++)
		storage_put(job->held.at[i]);
	for (size_t i = 0; i < job->commands.count; i++) {
		if (job->commands.at[i].kind == COMMAND_KERNEL)
			free(job->commands.at[i].kernel.args);
		if (job->commands.at[i].kind == COMMAND_CAST)
			free(job->commands.at[i].cast.each);
	}
	free(job->commands.at);
	free(job->held.at);
	free(job->registrations.at);
	free(job->written.at);
	free(job->tracked.at);
	free(job->asked.at);
	free(job);
}

int job_hold(struct job *job, gmm_id id, uint64_t offset, uint64_t extent, struct spot *spot)
{
	struct storage *s;
	uint64_t handle;
	int ret;

	ret = vec_reserve(&job->held, job->held.count + 1);
	if (!ret)
		ret = storage_get(job->gmm, id, &s);
	if (ret)
		return ret;
	job->held.at[job->held.count++] = s;

	ret = storage_check_range(s, offset, extent);
	if (ret)
		return ret;
	*spot = (struct spot){ s, s->addr + offset };

	ret = await_last_tenant(s, job->queue);
	if (ret)
		return ret;

	handle = load_acquire(&s->handle);
	if (handle == TRACK_ASK)
		return vec_push(&job->asked, s);
	return handle ? vec_push(&job->tracked, (struct tracked){ s, handle }) : 0;
}

static int resolve(struct job *job, const struct op *op, size_t index,
		   const struct gmm_tensor *bindings, struct spot *spot)
{
	const struct operand *operand = &op->operands[index];
	const struct gmm_tensor *base = bindings ? &bindings[operand->binding] : NULL;
	gmm_id id = base ? base->id : operand->tensor.id;
	struct device *device = job->gmm->device;
	int ret;

	ret = job_hold(job, id, operand->tensor.offset + (base ? base->offset : 0), operand->extent,
		       spot);
	if (ret)
		return ret;

	if (op->kind != COMMAND_COPY) {
		if (op->kind != COMMAND_CAST && device_is_gpu(device) &&
		    spot->storage->place != GMM_DEVICE)
			return fail(-EXDEV, "%s is in host memory; copy it to %s first",
				    name_of(job->gmm, id), device->name);
		if ((uintptr_t)spot->addr % operand->align)
			return fail(-EINVAL,
				    "a tensor in %s is not aligned to its %u-byte elements",
				    name_of(job->gmm, id), operand->align);
	}
	if (!operand->write)
		return 0;
	ret = storage_check_writable(spot->storage);
	if (ret)
		return ret;
	return vec_push(&job->written, (struct written){ spot->storage, (uintptr_t)spot->addr,
							 (uintptr_t)spot->addr + operand->extent });
}

int job_resolve_pair(struct job *job, const struct op *op, size_t index,
		     const struct gmm_tensor *bindings, struct spot *dst, struct spot *src)
{
	int ret = resolve(job, op, index, bindings, dst);

	if (!ret)
		ret = resolve(job, op, index + 1, bindings, src);
	if (!ret && (uintptr_t)dst->addr < (uintptr_t)src->addr + op->operands[index + 1].extent &&
	    (uintptr_t)src->addr < (uintptr_t)dst->addr + op->operands[index].extent)
		return fail(-EINVAL, "the source and the destination overlap");
	return ret;
}

/* Shortens *@size to what one copy can move at @offset, and says what kind of memory that is. */
static int reach(struct job *job, const struct spot *spot, uint64_t offset, bool write,
		 uint64_t *size, enum memory_kind *memory)
{
	struct registration *registration;
	int ret;

	*memory = storage_memory(spot->storage);
	if (!spot->storage->region || *memory == MEMORY_DEVICE)
		return 0;

	ret = vec_reserve(&job->registrations, job->registrations.count + 1);
	if (ret)
		return ret;
	*size = registration_get(job->gmm->regions, spot->storage->region, spot->addr + offset,
				 *size, write, job->queue, &registration);
	if (registration) {
		job->registrations.at[job->registrations.count++] = registration;
		*memory = MEMORY_PINNED;
	}
	return 0;
}

static int add_pieces(struct job *job, uint64_t size, const struct spot *dst,
		      const struct spot *src)
{
	bool dma = storage_memory(dst->storage) == MEMORY_DEVICE ||
		   storage_memory(src->storage) == MEMORY_DEVICE;
	int ret = 0;

	for (uint64_t at = 0; at < size && !ret;) {
		struct command c = { COMMAND_COPY, size - at, dst->addr + at, src->addr + at };

		if (dma)
			ret = reach(job, dst, at, true, &c.count, &c.copy.dst);
		if (dma && !ret)
			ret = reach(job, src, at, false, &c.count, &c.copy.src);
		if (!ret)
			ret = vec_push(&job->commands, c);
		at += c.count;
	}
	return ret;
}

static int add_copy(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	struct spot dst, src;
	int ret = job_resolve_pair(job, op, 0, bindings, &dst, &src);

	return ret ? ret : add_pieces(job, op->count, &dst, &src);
}

static int add_fill(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	struct command c = { COMMAND_FILL, op->count, .fill.width = op->args_size };
	struct spot dst;
	int ret = resolve(job, op, 0, bindings, &dst);

	if (ret || !op->count)
		return ret;
	c.dst = dst.addr;
	memcpy(&c.fill.element, op->args, op->args_size);
	return vec_push(&job->commands, c);
}

static int add_kernel(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	const struct gmm_kernel *kernel = op->kernel;
	char *args = aligned_alloc(64, align_up(op->args_size, 64));
	struct command c = { COMMAND_KERNEL, op->count,
			     .kernel = { kernel->host, kernel->function, args } };
	struct spot spot;
	int ret = 0;

	if (!args)
		return no_memory();
	memcpy(args, op->args, op->args_size);
	for (size_t i = 0; i < op->nr_operands && !ret; i++) {
		ret = resolve(job, op, i, bindings, &spot);
		if (!ret)
			memcpy(args + kernel->params[i].offset, &spot.addr, sizeof(spot.addr));
	}
	if (!ret && op->count)
		ret = vec_push(&job->commands, c);
	if (ret || !op->count)
		free(args);
	return ret;
}

int job_add(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	switch (op->kind) {
	case COMMAND_COPY:
		return add_copy(job, op, bindings);
	case COMMAND_FILL:
		return add_fill(job, op, bindings);
	case COMMAND_CAST:
		return job_add_casts(job, op, bindings);
	default:
		return add_kernel(job, op, bindings);
	}
}

static bool quiet(const struct job *job, uint64_t epoch)
{
	return load_relaxed(&job->quiet_at) == epoch + 1;
}

/*
 * Keeps the CPU off memory that has been unmapped since the job was queued. A
 * stale slot stays stale, so job_verify() reports whatever this skips.
 */
static bool admit(const struct batch *batch)
{
	const struct job *job = container_of(batch, struct job, batch);
	const struct tracker *tracker = &job->gmm->tracker;

	if (quiet(job, load_acquire(tracker->epoch)))
		return true;
	for (size_t i = 0; i < job->tracked.count; i++)
		if (track_stale(tracker, job->tracked.at[i].handle))
			return false;
	return true;
}

int job_seal(struct job *job)
{
	struct gmm *gmm = job->gmm;
	int ret;

	job->batch.commands = job->commands.at;
	job->batch.count = job->commands.count;
	job->batch.admit = job->tracked.count ? admit : NULL;
	ret = device_prepare(gmm->device, &job->batch, job->queue);
	if (ret != -ENOMEM || !device_is_gpu(gmm->device))
		return ret;

	/* The backend takes what it needs from the driver, and the pool may have it all, idle. */
	stash_drain(gmm, GMM_DEVICE);
	pool_trim(gmm->pools[GMM_DEVICE], 0);
	return device_prepare(gmm->device, &job->batch, job->queue);
}

int job_verify(struct job *job)
{
	const struct tracker *tracker = &job->gmm->tracker;
	bool all_valid = true, renew = false;
	uint64_t epoch;

	for (size_t i = 0; i < job->asked.count; i++) {
		int ret = storage_verify(job->asked.at[i]);

		if (ret)
			return ret;
	}
	if (!job->tracked.count)
		return 0;
	epoch = load_acquire(tracker->epoch);
	if (quiet(job, epoch))
		return 0;

	for (size_t i = 0; i < job->tracked.count; i++) {
		const struct tracked *tracked = &job->tracked.at[i];
		int ret;

		if (track_valid(tracker, tracked->handle))
			continue;
		all_valid = false;
		ret = storage_verify(tracked->storage);
		if (ret)
			return ret;
		renew |= load_acquire(&tracked->storage->handle) != tracked->handle;
	}
	if (all_valid)
		store_relaxed(&job->quiet_at, epoch + 1);
	return renew;
}

bool job_reaches(const struct job *job, const struct storage *s)
{
	for (size_t i = 0; i < job->held.count; i++)
		if (storages_overlap(job->held.at[i], s))
			return true;
	return false;
}

bool job_writes(const struct job *job, uint64_t start, uint64_t end)
{
	for (size_t i = 0; i < job->written.count; i++)
		if (job->written.at[i].start < end && start < job->written.at[i].end)
			return true;
	return false;
}
