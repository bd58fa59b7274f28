// SPDX-License-Identifier: MIT
/* Loads into the caller's tensors. Everything that can be checked is, before the first write. */
#include "load/request.h"
#include "stream/stream.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

struct destination {
	const char *name;
	struct wish wish;
	struct target target; /* for a partial wish, where all of its source would have to go */
	uint64_t start, end;
};

struct swap {
	const struct gmm_checkpoint *checkpoint;
	struct gmm_load_opts opts;
	struct job *job; /* runs nothing: it holds the storage, and tells if adopted memory moved */
	struct destination *destinations;
	size_t count;
	struct target *targets;
	size_t nr_targets;
};

static int check_layout(const struct swap *swap, struct wish *wish, const struct gmm_tensor *tensor,
			uint64_t *extent)
{
	int ret =
		wish->partial ? tensor_extent(tensor, extent) : tensor_dense_extent(tensor, extent);
	bool converts = tensor->dtype != wish->tensor.dtype;

	if (ret)
		return ret;
	if (!same_shape(tensor, &wish->tensor) ||
	    (converts && !(swap->opts.flags & GMM_LOAD_CONVERT)))
		return fail(-EINVAL, "it is %s, and the checkpoint has %s", layout_of(tensor),
			    layout_of(&wish->tensor));
	ret = converts ? cast_check_offered(tensor->dtype, wish->tensor.dtype) : 0;
	if (!ret)
		tensor_retype(&wish->tensor, tensor->dtype);
	return ret;
}

static int fail_view(const struct destination *d)
{
	return fail(-EOPNOTSUPP,
		    "the checkpoint has it as a view of \"%s\", so it must be the same view of "
		    "where that is loaded to; or else load it into new storage",
		    d->wish.source->name);
}

static int take(struct swap *swap, struct destination *d, const struct gmm_tensor *tensor)
{
	uint64_t extent;
	struct spot spot;
	int ret = check_layout(swap, &d->wish, tensor, &extent);

	if (!ret)
		ret = job_hold(swap->job, tensor->id, tensor->offset, extent, &spot);
	if (!ret)
		ret = storage_check_writable(spot.storage);
	if (ret)
		return ret;
	if (tensor->dtype != d->wish.source->dtype &&
	    (uintptr_t)spot.addr % (gmm_dtype_bits(tensor->dtype) / 8))
		return fail(-EINVAL, "it is not aligned to its elements");
	if (!same_layout(tensor, &d->wish.tensor))
		return fail_view(d);

	d->start = (uintptr_t)spot.addr - d->wish.tensor.offset;
	d->end = (uintptr_t)spot.addr + extent;
	d->target = (struct target){ d->wish.source, d->wish.cut, spot.addr, tensor->dtype,
				     storage_memory(spot.storage) == MEMORY_DEVICE };
	return 0;
}

/* A partial wish comes behind the whole tensor that it should lie in. */
static int by_address(const void *left, const void *right)
{
	const struct destination *a = left, *b = right;

	return a->start != b->start ? compare(a->start, b->start) :
				      compare(a->wish.partial, b->wish.partial);
}

static bool gets_the_same(const struct destination *a, const struct destination *b)
{
	return a->start == b->start && a->target.entry == b->target.entry &&
	       a->target.dtype == b->target.dtype && same_cut(&a->target.cut, &b->target.cut);
}

static int choose_targets(struct swap *swap)
{
	const struct destination *last = NULL;

	qsort(swap->destinations, swap->count, sizeof(*swap->destinations), by_address);
	for (const struct destination *d = swap->destinations; d < swap->destinations + swap->count;
	     d++) {
		if (!gmm_tensor_count(&d->wish.tensor) || (last && gets_the_same(last, d)))
			continue;
		if (d->wish.partial)
			return fail_in(fail_view(d), "tensor \"%s\"", d->name);
		if (last && d->start < last->end)
			return fail(
				-EINVAL,
				"tensors \"%s\" and \"%s\" share memory, but are not tied in the "
				"checkpoint; leave one of them out",
				last->name, d->name);
		swap->targets[swap->nr_targets++] = d->target;
		last = d;
	}
	return 0;
}

static int prepare(struct swap *swap, const struct gmm_list *list)
{
	int ret = list_check(list, !swap->opts.parts);

	if (ret)
		return ret;
	if (swap->opts.parts && swap->opts.nr_parts != list->count)
		return fail(-EINVAL, "there are %zu parts for %zu tensors", swap->opts.nr_parts,
			    list->count);
	swap->destinations = new_array(list->count, sizeof(*swap->destinations));
	swap->targets = new_array(list->count, sizeof(*swap->targets));
	if (!swap->destinations || !swap->targets)
		return no_memory();

	for (; swap->count < list->count; swap->count++) {
		struct destination *d = &swap->destinations[swap->count];

		ret = wish_make(swap->checkpoint, &swap->opts, swap->count,
				list->names ? list->names[swap->count] : NULL, &d->wish);
		if (ret)
			return ret;
		d->name = d->wish.entry->name;
		ret = take(swap, d, &list->tensors[swap->count]);
		if (ret)
			return fail_in(ret, "tensor \"%s\"", d->name);
	}
	return choose_targets(swap);
}

static int overwrite(struct swap *swap)
{
	struct job *job = swap->job;
	bool wrote = false;
	int ret = 0;

	for (size_t i = 0; i < job->held.count && !ret; i++)
		ret = streams_wait_for_contents(job->gmm, job->held.at[i]);
	if (!ret)
		ret = job_verify(job);
	if (ret >= 0)
		ret = read_targets(job->gmm, swap->targets, swap->nr_targets, &swap->opts, &wrote);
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
	struct swap swap = { checkpoint };
	int ret = load_begin(gmm, checkpoint, opts, &swap.opts);

	if (!ret && swap.opts.dtype)
		ret = fail(-EINVAL,
			   "the tensors have their dtypes; set GMM_LOAD_CONVERT to cast to them");
	if (!ret)
		ret = job_create(gmm, NULL, &swap.job);
	if (ret)
		return ret;
	ret = prepare(&swap, tensors);
	ret = ret ? fail_in(ret, "%s", checkpoint->path) : overwrite(&swap);
	job_put(swap.job);
	free(swap.destinations);
	free(swap.targets);
	return ret;
}
