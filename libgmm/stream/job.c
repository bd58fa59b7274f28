// SPDX-License-Identifier: MIT
#include <string.h>

#include "device/put.h"
#include "stream/wait.h"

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

void job_set_fences(struct job *job, struct fence fence)
{
	size_t kept = 0;

	for (size_t i = 0; i < job->held.count; i++) {
		if (storage_set_fence(job->held.at[i], fence))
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
		registration_put(job->registrations.at[i]);
	for (size_t i = 0; i < job->held.count; i++) {
		struct gmm_arena *arena = unwritten_arena_of(job->held.at[i]);

		if (arena)
			arena->users--;
		storage_put(job->held.at[i]);
	}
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
	free(job->reads.at);
	free(job->tracked.at);
	free(job->driver_checked.at);
	free(job);
}

int job_hold(struct job *job, gmm_id id, uint64_t offset, uint64_t extent,
	     struct resolved_operand *resolved)
{
	struct gmm_arena *arena;
	struct storage *s;
	uint64_t handle;
	int ret;

	ret = vec_reserve(&job->held, job->held.count + 1) ?: storage_get(job->gmm, id, &s);
	if (ret)
		return ret;
	job->held.at[job->held.count++] = s;
	arena = unwritten_arena_of(s);
	if (arena) {
		arena->users++;
		if (arena->asleep)
			return fail(-ENXIO, "%s is asleep; wake its arena first",
				    name_of(job->gmm, id));
	}

	ret = storage_check_range(s, offset, extent);
	if (ret)
		return ret;
	*resolved = (struct resolved_operand){ s, s->addr + offset };

	ret = stream_wait_previous_owner(s, job->queue);
	if (ret)
		return ret;

	handle = load_acquire(&s->handle);
	if (handle == TRACK_SLOW_PATH)
		return vec_push(&job->driver_checked,
				(struct tracked){ s, load_acquire(storage_handle(s)) });
	return handle ? vec_push(&job->tracked, (struct tracked){ s, handle }) : 0;
}

int job_add_read(struct job *job, struct storage *s, uint64_t start, uint64_t size, bool whole)
{
	struct gmm_arena *arena = unwritten_arena_of(s);

	if (likely(!arena || !arena->has_unwritten))
		return 0;
	return vec_push(&job->reads, (struct arena_read){ arena, start, start + size, whole });
}

int job_check_reads(struct job *job)
{
	int ret = unlikely(job->reads.count) ? unwritten_check(job->reads.at, job->reads.count) : 0;

	if (!ret)
		job->reads.count = 0;
	return ret;
}

/* Checks that the processor that runs the operation can access the operand. */
static int check_access(struct job *job, const struct op *op, const struct operand *operand,
			const struct resolved_operand *resolved)
{
	const struct device *device = job->gmm->device;
	bool host_call = op->kernel && op->kernel->host_call;
	gmm_id id = resolved->storage->id;

	if (device->is_gpu && op->kind != OP_CAST &&
	    resolved->storage->place != (host_call ? GMM_HOST : GMM_DEVICE))
		return fail(-EXDEV, "%s is in %s memory; copy it to %s first",
			    name_of(job->gmm, id), host_call ? "device" : "host",
			    host_call ? "the host" : device->name);
	if ((uintptr_t)resolved->addr % operand->align)
		return fail(-EINVAL, "a tensor in %s is not aligned to its %u-byte elements",
			    name_of(job->gmm, id), operand->align);
	return 0;
}

static int resolve(struct job *job, const struct op *op, size_t index,
		   const struct gmm_tensor *bindings, struct resolved_operand *resolved)
{
	const struct operand *operand = &op->operands[index];
	const struct gmm_tensor *base = bindings ? &bindings[operand->binding] : NULL;
	gmm_id id = base ? base->id : operand->tensor.id;
	int ret;

	ret = job_hold(job, id, operand->tensor.offset + (base ? base->offset : 0), operand->extent,
		       resolved);
	if (ret)
		return ret;

	ret = op->kind == OP_COPY || op->kind == OP_PUT ? 0 :
							  check_access(job, op, operand, resolved);
	if (ret)
		return ret;
	/*
	 * A graph's reads are those of its bindings, since an earlier node may write this operand.
	 */
	if (!operand->write)
		return bindings ? 0 :
				  job_add_read(job, resolved->storage, (uintptr_t)resolved->addr,
					       operand->extent, false);
	ret = storage_check_writable(resolved->storage);
	if (ret)
		return ret;
	return vec_push(&job->written,
			(struct written){ resolved->storage, (uintptr_t)resolved->addr,
					  (uintptr_t)resolved->addr + operand->extent });
}

int job_resolve_pair(struct job *job, const struct op *op, size_t index,
		     const struct gmm_tensor *bindings, struct resolved_operand *dst,
		     struct resolved_operand *src)
{
	int ret = resolve(job, op, index, bindings, dst);

	if (!ret)
		ret = resolve(job, op, index + 1, bindings, src);
	if (!ret && (uintptr_t)dst->addr < (uintptr_t)src->addr + op->operands[index + 1].extent &&
	    (uintptr_t)src->addr < (uintptr_t)dst->addr + op->operands[index].extent)
		return fail(-EINVAL, "the source and the destination overlap");
	return ret;
}

/* Shortens *@size to what one copy can move at @offset, and sets its kind in *@memory. */
static int prepare_dma(struct job *job, const struct resolved_operand *resolved, uint64_t offset,
		       bool write, uint64_t *size, enum memory_kind *memory)
{
	struct registration *registration;
	int ret;

	*memory = storage_memory(resolved->storage);
	if (!resolved->storage->region || *memory == MEMORY_DEVICE)
		return 0;

	ret = vec_reserve(&job->registrations, job->registrations.count + 1);
	if (ret)
		return ret;
	*size = registration_get(job->gmm->regions, resolved->storage->region,
				 resolved->addr + offset, *size, write, job->queue, &registration);
	if (registration) {
		job->registrations.at[job->registrations.count++] = registration;
		*memory = MEMORY_PINNED;
	}
	return 0;
}

static int add_copy_commands(struct job *job, const struct op *op,
			     const struct resolved_operand *dst, const struct resolved_operand *src)
{
	bool dma = storage_memory(dst->storage) == MEMORY_DEVICE ||
		   storage_memory(src->storage) == MEMORY_DEVICE;
	int ret = 0;

	for (uint64_t at = 0; at < op->count && !ret;) {
		struct command c = { COMMAND_COPY, op->count - at, dst->addr + at, src->addr + at,
				     .copy.peer = op->peer };

		if (dma)
			ret = prepare_dma(job, dst, at, true, &c.count, &c.copy.dst);
		if (dma && !ret)
			ret = prepare_dma(job, src, at, false, &c.count, &c.copy.src);
		if (!ret)
			ret = vec_push(&job->commands, c);
		at += c.count;
	}
	return ret;
}

static int add_copy(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	struct resolved_operand dst, src;
	int ret = job_resolve_pair(job, op, 0, bindings, &dst, &src);

	return ret ? ret : add_copy_commands(job, op, &dst, &src);
}

static int add_fill(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	struct command c = { COMMAND_FILL, op->count, .fill.width = op->args_size };
	struct resolved_operand dst;
	int ret = resolve(job, op, 0, bindings, &dst);

	if (ret || !op->count)
		return ret;
	c.dst = dst.addr;
	memcpy(&c.fill.element, op->args, op->args_size);
	return vec_push(&job->commands, c);
}

static void put_on_cpu(const void *args, uint64_t begin, uint64_t end)
{
	const struct put_args *put = args;

	memcpy(put->dst, put->bytes, end);
}

static int add_put(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	struct resolved_operand dst;
	int ret = resolve(job, op, 0, bindings, &dst);

	if (!ret)
		ret = vec_reserve(&job->commands,
				  job->commands.count + div_up(op->count, PUT_CHUNK));
	for (uint64_t at = 0; at < op->count && !ret; at += PUT_CHUNK) {
		struct put_args *put = calloc(1, sizeof(*put));
		struct command *c;

		if (!put)
			return no_memory();
		c = &job->commands.at[job->commands.count++];
		*c = (struct command){ COMMAND_KERNEL, min_u64(PUT_CHUNK, op->count - at) };
		c->kernel.host = put_on_cpu;
		c->kernel.function = job->gmm->device->put;
		c->kernel.args = put;
		c->kernel.on_cpu = storage_memory(dst.storage) != MEMORY_DEVICE;
		put->dst = dst.addr + at;
		memcpy(put->bytes, (char *)op->args + at, c->count);
	}
	return ret;
}

static int add_kernel(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	const struct gmm_kernel *kernel = op->kernel;
	char *args = aligned_alloc(64, align_up(op->args_size, 64));
	struct command c = { COMMAND_KERNEL, op->count,
			     .kernel = { kernel->host, kernel->function, args, kernel->grain,
					 kernel->host_call } };
	bool runs = op->count || kernel->host_call;
	struct resolved_operand resolved;
	int ret = 0;

	if (!args)
		return no_memory();
	memcpy(args, op->args, op->args_size);
	for (size_t i = 0; i < op->nr_operands && !ret; i++) {
		ret = resolve(job, op, i, bindings, &resolved);
		if (!ret)
			memcpy(args + kernel->params[i].offset, &resolved.addr,
			       sizeof(resolved.addr));
	}
	if (!ret && runs)
		ret = vec_push(&job->commands, c);
	if (ret || !runs)
		free(args);
	return ret;
}

int job_add(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	switch (op->kind) {
	case OP_COPY:
		return add_copy(job, op, bindings);
	case OP_FILL:
		return add_fill(job, op, bindings);
	case OP_PUT:
		return add_put(job, op, bindings);
	case OP_CAST:
		return job_add_casts(job, op, bindings);
	default:
		return add_kernel(job, op, bindings);
	}
}
