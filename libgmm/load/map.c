// SPDX-License-Identifier: MIT
#include <string.h>
#include <sys/mman.h>

#include "core/limits.h"
#include "load/map.h"
#include "storage/id.h"
#include "storage/subrange.h"

/* Dropping the pages of a smaller storage is not worth a system call. */
#define DISCARD_MIN (64 * KIB)
/* A smaller mapping, such as one batch of a streaming load, gives its pages back all at once. */
#define DISCARD_MAPPING_MIN (128 * MIB)
/* A read fault maps the cached pages in an aligned window of this size, by default. */
#define FAULT_AROUND (64 * KIB)

bool map_layout(const struct load_request *request, struct gmm_tensor *tensor, uint64_t *start,
		uint64_t *end)
{
	const struct byte_slice *slice = &request->slice;
	const struct entry *entry = request->source;
	const uint32_t bits = gmm_dtype_bits(entry->dtype);
	struct gmm_tensor whole;

	if (!entry->shard->source->ops->map || request->dtype != entry->dtype ||
	    !gmm_tensor_count(&request->tensor) || entry->offset % div_up(bits, 8))
		return false;
	*tensor = request->tensor;
	tensor->offset += slice->start;
	*start = slice->start;
	*end = entry->size - slice->period + slice->start + slice->size;
	if (slice->period == entry->size)
		return true;

	if (bits < 8 || entry->ndim > GMM_MAX_DIMS ||
	    gmm_tensor_init(&whole, 0, entry->dtype, entry->ndim, entry->shape))
		return false;
	memcpy(tensor->strides, whole.strides, sizeof(whole.strides));
	return true;
}

int map_open(struct source *source, uint64_t start, uint64_t end, struct mapping **out)
{
	struct mapping *mapping = malloc(sizeof(*mapping));
	void *addr;
	int ret;

	start = align_down(start, page_size());
	ret = mapping ? source->ops->map(source, start, end - start, &addr) : no_memory();
	if (ret) {
		free(mapping);
		return ret;
	}
	*mapping = (struct mapping){ source_get(source), addr, start, end - start, 1 };
	*out = mapping;
	return 0;
}

void map_put(struct mapping *mapping)
{
	if (!mapping || --mapping->refs)
		return;
	munmap(mapping->addr, mapping->size);
	source_close(mapping->source);
	free(mapping);
}

/* Populating all of the range would look up every page, which takes longer than mapping them. */
bool map_prefault_warm(const struct read_target *target)
{
	const struct byte_slice *slice = &target->slice;
	struct source *source = target->entry->shard->source;
	const uintptr_t start = (uintptr_t)target->dst + slice->start;
	const size_t step = max_u64(FAULT_AROUND, page_size());

	if (source->ops->probe(source, target->entry->offset + slice->start, slice->size) !=
	    RESIDENCY_WARM)
		return false;
	for (uintptr_t at = align_down(start, page_size()); at < start + slice->size;
	     at = align_down(at, step) + step)
		if (madvise((void *)at, page_size(), MADV_POPULATE_READ))
			return false;
	return true;
}

/* While its neighbours keep the mapping, the pages that it has copied on write must still go. */
static void close_storage(struct storage *s)
{
	struct mapping *mapping = s->mapped->mapping;
	uintptr_t start = align_up((uintptr_t)s->addr, page_size());
	uintptr_t end = align_down((uintptr_t)s->addr + s->size, page_size());

	if (end >= start + DISCARD_MIN && mapping->size > DISCARD_MAPPING_MIN && mapping->refs > 1)
		madvise((void *)start, end - start, MADV_DONTNEED);
	map_put(mapping);
	free(s->mapped);
}

static void release(struct storage *s)
{
	close_storage(s);
	id_free_slot(s);
}

static int revalidate(struct storage *s, uint64_t *handle)
{
	struct source *source = s->mapped->mapping->source;
	int ret = source->ops->check_unchanged(source);

	return ret == -EBADMSG ? STALE_MODIFIED : ret;
}

static enum memory_kind memory(struct storage *s)
{
	return MEMORY_PAGEABLE;
}

static enum gmm_guarantee guarantee(struct storage *s)
{
	return GMM_MAPPED;
}

static const struct backing_ops mapped_ops = {
	.release = release,
	.revalidate = revalidate,
	.version = storage_owner_version,
	.written = storage_owner_written,
	.memory = memory,
	.is_shared = storage_owner_is_shared,
	.guarantee = guarantee,
	.unlink = subrange_unlink_mapped,
	.close = close_storage,
	.owned = true,
};

int map_create_storage(struct gmm *gmm, struct mapping *mapping, const struct entry *entry,
		       uint64_t start, uint64_t end, gmm_id *out)
{
	const uintptr_t data = (uintptr_t)map_address(mapping, entry);
	struct storage_labels labels;
	struct mapped_range *range;
	struct storage *s;
	int ret = storage_labels_init(&labels, entry->name, mapping->source->name);

	if (ret)
		return ret;
	range = malloc(sizeof(*range));
	ret = range ? id_alloc_slot(&s) : no_memory();
	if (ret) {
		free(range);
	} else {
		*range = (struct mapped_range){ .mapping = mapping };
		mapping->refs++;
		s->mapped = range;
		s->addr = (char *)(data + start);
		s->size = end - start;
		s->place = GMM_HOST;
		s->adopt_flags = 0;
		s->backing = &mapped_ops;
		store_release(&s->handle, TRACK_SLOW_PATH);
		*out = subrange_publish_mapped(gmm, s, &labels);
	}
	storage_labels_release(&labels);
	return ret;
}
