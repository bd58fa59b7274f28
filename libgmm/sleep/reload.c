// SPDX-License-Identifier: MIT
/* Lets a checkpoint stand in for the backups of the extents that equal its tensors. */
#include "load/request.h"
#include "sleep/sleep.h"

#define PART MIB

struct file_digest {
	const struct gmm_checkpoint *checkpoint;
	const struct entry *entry;
	const struct extent *extent;
	_Atomic uint64_t sum;
};

static int digest_part(void *arg, size_t index)
{
	struct file_digest *digest = arg;
	const uint32_t dtype = digest->extent->dtype, width = gmm_dtype_bits(dtype) / 8;
	const uint64_t at = index * PART,
		       size = min_u64(PART, extent_range(digest->extent).size - at);
	char *buf = malloc(size);
	int ret;

	if (!buf)
		return no_memory();
	if (dtype == digest->entry->dtype)
		ret = checkpoint_read(digest->entry, at, buf, size, true);
	else
		ret = gmm_checkpoint_read_cast(digest->checkpoint, digest->entry->index, at / width,
					       buf, size / width, dtype, 0);
	if (!ret)
		digest->sum +=
			scan_lane(SCAN_DIGEST, (struct scan_tile){ buf, size, at / 8 }, 0, 1);
	free(buf);
	return ret;
}

/* Whatever is wrong with the file's tensor, the extent can have a backup instead. */
static const struct entry *find_equal(struct gmm_arena *arena, const struct extent *extent)
{
	struct file_digest digest = { arena->sleep->checkpoint, .extent = extent };
	const uint64_t size = extent_range(extent).size;
	struct load_request request;

	if (load_request_init(digest.checkpoint, &(struct gmm_load_opts){}, 0, extent->name,
			      &request) ||
	    request.partial)
		return NULL;
	digest.entry = request.source;
	request.dtype = extent->dtype;
	if (extent->dtype != digest.entry->dtype &&
	    (gmm_dtype_bits(extent->dtype) < 8 || gmm_dtype_bits(digest.entry->dtype) < 8))
		return NULL;
	if (load_request_bytes(&request) != size ||
	    workers_run(arena->gmm->workers, div_up(size, PART), digest_part, &digest))
		return NULL;
	return digest.sum == extent->digest ? digest.entry : NULL;
}

int sleep_match_checkpoint(struct gmm_arena *arena, extent_vec *extents)
{
	int ret = checkpoint_check_readable(arena->sleep->checkpoint, true);

	if (ret)
		return fail_in(ret, "%s", arena->sleep->checkpoint->path);
	for_each_extent(extent, extents)
		if (extent->name && extent->has_digest && !extent->saved)
			extent->entry = find_equal(arena, extent);
	return 0;
}

static int verify(struct gmm_arena *arena, const scan_vec *ranges)
{
	struct device *device = arena->gmm->device;
	int ret = device_scan(device, device->is_gpu, SCAN_DIGEST, ranges);
	size_t next = 0;

	for_each_extent(extent, &arena->sleep->extents)
		if (!ret && extent->entry && next < ranges->count &&
		    ranges->at[next++].result != extent->digest)
			ret = fail(-EBADMSG, "%s: tensor \"%s\" has changed since the sleep",
				   arena->sleep->checkpoint->path, extent->name);
	return ret;
}

static struct read_target target_of(const struct gmm_arena *arena, const struct extent *extent)
{
	return (struct read_target){ extent->entry, slice_whole(extent->entry),
				     (char *)(uintptr_t)extent->start, extent->dtype,
				     arena->gmm->device->is_gpu };
}

int sleep_reload(struct gmm_arena *arena)
{
	VEC(struct read_target) targets = {};
	scan_vec ranges = {};
	bool wrote;
	int ret = 0;

	for_each_extent(extent, &arena->sleep->extents) {
		if (!extent->entry || ret)
			continue;
		ret = vec_push(&ranges, extent_range(extent));
		if (!ret)
			ret = vec_push(&targets, target_of(arena, extent));
	}
	if (!ret && targets.count)
		ret = load_read_targets(arena->gmm, targets.at, targets.count,
					&(struct gmm_load_opts){}, &wrote);
	if (!ret)
		ret = verify(arena, &ranges);
	if (ret == -EBADMSG)
		error_append("; discard the tensors from that file, and wake again");
	free(targets.at);
	free(ranges.at);
	return ret;
}
