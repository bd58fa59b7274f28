// SPDX-License-Identifier: MIT
/* Loads into the caller's tensors. Every possible check comes before the first write. */
#include "load/checked_cast.h"
#include "load/request.h"
#include "stream/stream.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

struct destination {
	const char *name;
	struct load_request request;
	/* For a partial request, where all of its source would have to go. */
	struct read_target target;
	uint64_t start, end;
	uint64_t origin; /* where its source would start */
	bool own_range; /* it is a view of an unlisted base, and is read by itself */
};

struct load_into {
	const struct gmm_checkpoint *checkpoint;
	struct gmm_load_opts opts;
	struct job *job; /* has no commands: holds the storage, and detects remapped memory */
	struct destination *destinations;
	size_t count;
	struct read_target *targets;
	size_t nr_targets;
};

static int check_layout(const struct load_into *l, struct load_request *request,
			const struct gmm_tensor *tensor, uint64_t *extent)
{
	int ret = request->partial ? tensor_extent(tensor, extent) :
				     tensor_dense_extent(tensor, extent);
	bool converts = tensor->dtype != request->tensor.dtype;

	if (ret)
		return ret;
	if (!tensor_same_shape(tensor, &request->tensor) ||
	    (converts && !(l->opts.flags & GMM_LOAD_CONVERT)))
		return fail(-EINVAL, "it is %s, and the checkpoint has %s", layout_of(tensor),
			    layout_of(&request->tensor));
	ret = converts ? tensor_check_cast_dtypes(tensor->dtype, request->tensor.dtype) : 0;
	if (!ret)
		request->tensor = load_request_layout(request, tensor->dtype);
	return ret;
}

static int fail_view(const struct destination *d)
{
	if (d->request.source->unlisted)
		return fail(
			-EOPNOTSUPP,
			"the checkpoint has it as %s, and it is loaded in place only with those "
			"strides and if they leave no gaps; or else load it into new storage",
			layout_of(&d->request.tensor));
	return fail(-EOPNOTSUPP,
		    "the checkpoint has it as a view of \"%s\", so it must be the same view of "
		    "where that is loaded to; or else load it into new storage",
		    d->request.source->name);
}

/* Narrows the target of a view of an unlisted base to the memory from @start to the view's end. */
static void read_from(struct destination *d, uint64_t start)
{
	const uint32_t from = gmm_dtype_bits(d->target.entry->dtype);
	const uint32_t to = gmm_dtype_bits(d->target.dtype);

	d->target.slice.start = (start - d->origin) * from / to;
	d->target.slice.size = (d->end - start) * from / to;
	d->target.dst = (char *)(uintptr_t)start;
	d->start = start;
}

static bool has_no_gaps(const struct gmm_tensor *tensor, uint64_t extent)
{
	return !tensor_overlaps_itself(tensor) &&
	       gmm_tensor_count(tensor) * gmm_dtype_bits(tensor->dtype) / 8 == extent;
}

static int add_destination(struct load_into *l, struct destination *d,
			   const struct gmm_tensor *tensor)
{
	uint64_t extent;
	struct resolved_operand spot;
	int ret = check_layout(l, &d->request, tensor, &extent);

	if (!ret)
		ret = job_hold(l->job, tensor->id, tensor->offset, extent, &spot);
	if (!ret)
		ret = storage_check_writable(spot.storage);
	if (ret)
		return ret;
	if (tensor->dtype != d->request.source->dtype &&
	    (uintptr_t)spot.addr % (gmm_dtype_bits(tensor->dtype) / 8))
		return fail(-EINVAL, "it is not aligned to its elements");
	if (!tensor_same_layout(tensor, &d->request.tensor))
		return fail_view(d);

	d->start = d->origin = (uintptr_t)spot.addr - d->request.tensor.offset;
	d->end = (uintptr_t)spot.addr + extent;
	d->target =
		(struct read_target){ d->request.source, d->request.slice, spot.addr, tensor->dtype,
				      storage_memory(spot.storage) == MEMORY_DEVICE };
	if (d->request.partial && d->request.source->unlisted) {
		read_from(d, (uintptr_t)spot.addr);
		d->own_range = has_no_gaps(tensor, extent);
	}
	return 0;
}

/* A partial request sorts after the whole tensor that should contain it. */
static int by_address(const void *left, const void *right)
{
	const struct destination *a = left, *b = right;

	if (a->start != b->start)
		return compare(a->start, b->start);
	return compare(a->request.partial, b->request.partial) ?:
								 compare(b->own_range, a->own_range);
}

/* Returns whether @b starts inside @a, and both are the same views of an unlisted base. */
static bool continues(const struct destination *a, const struct destination *b)
{
	return a->own_range && b->request.partial && b->start < a->end && a->origin == b->origin &&
	       a->target.entry == b->target.entry && a->target.dtype == b->target.dtype;
}

static bool is_same_target(const struct destination *a, const struct destination *b)
{
	return a->start == b->start && a->target.entry == b->target.entry &&
	       a->target.dtype == b->target.dtype && same_slice(&a->target.slice, &b->target.slice);
}

static int choose_targets(struct load_into *l)
{
	const struct destination *last = NULL;

	qsort(l->destinations, l->count, sizeof(*l->destinations), by_address);
	for (struct destination *d = l->destinations; d < l->destinations + l->count; d++) {
		if (!gmm_tensor_count(&d->request.tensor) || (last && is_same_target(last, d)))
			continue;
		if (last && continues(last, d)) {
			if (d->end <= last->end)
				continue;
			read_from(d, last->end);
		}
		if (d->request.partial && !d->own_range)
			return fail_in(fail_view(d), "tensor \"%s\"", d->name);
		if (last && d->start < last->end)
			return fail(
				-EINVAL,
				"tensors \"%s\" and \"%s\" share memory, but are not tied in the "
				"checkpoint; leave one of them out",
				last->name, d->name);
		l->targets[l->nr_targets++] = d->target;
		last = d;
	}
	return 0;
}

static int prepare(struct load_into *l, const struct gmm_list *list)
{
	int ret = tensor_list_check(list, !l->opts.parts);

	if (ret)
		return ret;
	if (l->opts.parts && l->opts.nr_parts != list->count)
		return fail(-EINVAL, "there are %zu parts for %zu tensors", l->opts.nr_parts,
			    list->count);
	l->destinations = new_array(list->count, sizeof(*l->destinations));
	l->targets = new_array(list->count, sizeof(*l->targets));
	if (!l->destinations || !l->targets)
		return no_memory();

	for (; l->count < list->count; l->count++) {
		struct destination *d = &l->destinations[l->count];

		ret = load_request_init(l->checkpoint, &l->opts, l->count,
					list->names ? list->names[l->count] : NULL, &d->request);
		if (ret)
			return ret;
		d->name = d->request.entry->name;
		ret = add_destination(l, d, &list->tensors[l->count]);
		if (ret)
			return fail_in(ret, "tensor \"%s\"", d->name);
	}
	return choose_targets(l);
}

/* Without checksums or a cast that may overflow, a first pass could find nothing. */
static bool has_data_to_check(const struct load_into *l)
{
	for (const struct read_target *t = l->targets; t < l->targets + l->nr_targets && t->entry;
	     t++)
		if (((t->entry->shard->flags & GMM_ENTRY_CHECKSUMS) &&
		     !(l->opts.flags & GMM_LOAD_NO_VERIFY)) ||
		    (t->dtype != t->entry->dtype && !(l->opts.flags & GMM_LOAD_SATURATE) &&
		     checked_cast_may_overflow(t->dtype, t->entry->dtype)))
			return true;
	return false;
}

static int overwrite(struct load_into *l)
{
	struct job *job = l->job;
	bool wrote = false;
	int ret = 0;

	if (!(l->opts.flags & GMM_LOAD_ONE_PASS) && has_data_to_check(l))
		l->opts.flags |= GMM_LOAD_VERIFY_FIRST;
	for (size_t i = 0; i < job->held.count && !ret; i++)
		ret = stream_wait_contents(job->gmm, job->held.at[i]);
	if (!ret)
		ret = job_verify(job);
	if (ret >= 0)
		ret = load_read_targets(job->gmm, l->targets, l->nr_targets, &l->opts, &wrote);
	if (!ret)
		ret = job_verify(job);

	for (size_t i = 0; wrote && i < job->held.count; i++)
		storage_written(job->held.at[i]);
	if (ret < 0 && wrote)
		error_append("; the tensors are partly overwritten");
	return ret < 0 ? ret : 0;
}

int gmm_checkpoint_load_into(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			     const struct gmm_list *tensors, const struct gmm_load_opts *opts)
{
	struct load_into l = { checkpoint };
	int ret = load_begin(gmm, checkpoint, opts, &l.opts);

	if (!ret && (l.opts.flags & GMM_LOAD_MAP))
		ret = fail(-EINVAL, "existing tensors cannot map a file");
	if (!ret && (l.opts.dtype || l.opts.dtypes))
		ret = fail(-EINVAL,
			   "the tensors have their dtypes; set GMM_LOAD_CONVERT to cast to them");
	if (!ret)
		ret = job_create(gmm, NULL, &l.job);
	if (ret)
		return ret;
	ret = prepare(&l, tensors);
	ret = ret ? fail_in(ret, "%s", checkpoint->path) : overwrite(&l);
	job_put(l.job);
	free(l.destinations);
	free(l.targets);
	return ret;
}
