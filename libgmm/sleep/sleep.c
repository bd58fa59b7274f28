// SPDX-License-Identifier: MIT
/*
 * The public calls. A sleep does all that can fail before it unmaps, and a failed wake unmaps
 * again.
 */
#include "sleep/sleep.h"
#include "core/opts.h"
#include "pool/reclaim.h"

static void close_checkpoint(struct sleep_state *state)
{
	for_each_extent(extent, &state->extents)
		extent->entry = NULL;
	gmm_checkpoint_close(state->checkpoint);
	state->checkpoint = NULL;
}

static void release_backups(struct gmm_arena *arena)
{
	sleep_free_extents(&arena->sleep->extents);
	sleep_trim_backups(arena, true);
}

static void release_state(struct gmm_arena *arena)
{
	sleep_free_registrations(arena);
	close_checkpoint(arena->sleep);
	release_backups(arena);
	unwritten_remove(arena, 0, UINT64_MAX);
	free(arena->sleep);
}

static int check_arena(const struct gmm_arena *arena)
{
	return arena ? context_check(arena->gmm) : fail(-EINVAL, "the arena is NULL");
}

int sleep_begin(struct gmm_arena *arena)
{
	int ret = check_arena(arena);

	if (ret)
		return ret;
	pthread_mutex_lock(&arena->sleep_lock);
	if (arena->sleep)
		return 0;
	arena->sleep = calloc(1, sizeof(*arena->sleep));
	if (!arena->sleep)
		return sleep_end(arena, no_memory());
	list_init(&arena->sleep->registrations);
	arena->release_sleep = release_state;
	return 0;
}

int sleep_end(struct gmm_arena *arena, int ret)
{
	pthread_mutex_unlock(&arena->sleep_lock);
	return ret;
}

int sleep_check_awake(const struct gmm_arena *arena)
{
	return arena->asleep ? fail(-ENXIO, "the arena is asleep; wake it first") : 0;
}

static int read_opts(struct gmm_sleep_opts *opts, const struct gmm_sleep_opts *theirs)
{
	int ret = opts_read(opts, theirs) ?: check_flags(opts->reserved, 0);

	if (!ret && opts->rest > GMM_UNUSED)
		return fail(-EINVAL,
			    "invalid contents %u; choose GMM_KEEP, GMM_DISCARD or GMM_UNUSED",
			    opts->rest);
	return ret;
}

/* A range that is listed and then not discarded has no mark, so a failure here does no harm. */
static int list_discarded(struct gmm_arena *arena, const extent_vec *extents)
{
	const struct device *device = arena->gmm->device;
	int ret = 0;

	for_each_extent(extent, extents) {
		struct storage *s;

		if (ret || extent->contents != GMM_DISCARD)
			continue;
		if (device->is_gpu && !device->scan)
			return fail(
				-EOPNOTSUPP,
				"libgmm's kernels cannot run on %s, so nothing can be discarded",
				device->name);
		ret = unwritten_add(
			arena, extent->start, extent->end,
			&(struct discarded){ extent->owner, extent->reach, extent->scratch },
			extent->name);
		if (!ret && !storage_get(arena->gmm, extent->owner, &s)) {
			storage_written(s);
			storage_put(s);
		}
	}
	return ret;
}

/* The new extents replace the old before a backup is written, so that none is saved by mistake. */
static int save_contents(struct gmm_arena *arena, const struct gmm_sleep_opts *opts)
{
	struct sleep_state *state = arena->sleep;
	extent_vec extents = {};
	int ret = sleep_find_extents(arena, opts, &extents) ?: sleep_compare(arena, &extents);

	if (!ret && state->checkpoint)
		ret = sleep_match_checkpoint(arena, &extents);
	if (ret) {
		sleep_free_extents(&extents);
		return ret;
	}
	sleep_free_extents(&state->extents);
	state->extents = extents;
	ret = sleep_assign_backups(arena, &state->extents, false);
	sleep_trim_backups(arena, false);
	return ret ?: sleep_copy(arena, false);
}

static int fall_asleep(struct gmm_arena *arena, const struct gmm_sleep_opts *opts)
{
	struct sleep_state *state = arena->sleep;
	int ret = opts->checkpoint ? gmm_checkpoint_open(opts->checkpoint, &state->checkpoint) : 0;

	if (ret)
		return ret;
	arena->asleep = true;
	ret = sleep_quiesce(arena) ?: save_contents(arena, opts);
	if (!ret)
		ret = arena_prepare_unmap(arena) ?: list_discarded(arena, &state->extents);
	if (ret) {
		close_checkpoint(state);
		arena->asleep = false;
		return ret;
	}
	state->in_checkpoint = 0;
	for_each_extent(extent, &state->extents)
		state->in_checkpoint += extent->entry ? extent_range(extent).size : 0;
	sleep_deregister_all(arena);
	arena_unmap(arena);
	return 0;
}

static int by_start(const void *left, const void *right)
{
	return compare(((const struct extent *)left)->start, ((const struct extent *)right)->start);
}

/* The new discards may overlap kept extents. They win, since the wake marks them last. */
static int discard_more(struct gmm_arena *arena, const struct gmm_sleep_opts *opts)
{
	extent_vec *old = &arena->sleep->extents, new = {};
	int ret = sleep_find_extents(arena, opts, &new);
	size_t i = 0;

	if (!ret)
		ret = vec_reserve(old, old->count + new.count) ?: list_discarded(arena, &new);
	if (ret) {
		sleep_free_extents(&new);
		return ret;
	}
	for_each_extent(extent, old) {
		while (i < new.count &&new.at[i].end <= extent->start)
			i++;
		if (i < new.count &&new.at[i].contents ==
		    GMM_DISCARD &&new.at[i].start <= extent->start &&new.at[i].end >= extent->end)
			extent->contents = GMM_UNUSED;
	}
	for_each_extent(extent, &new) {
		if (extent->contents == GMM_DISCARD) {
			old->at[old->count++] = *extent;
			extent->name = NULL;
		}
	}
	sleep_free_extents(&new);
	sleep_prune_extents(old);
	vec_sort(old, by_start);
	sleep_trim_backups(arena, false);
	return 0;
}

int gmm_arena_sleep(struct gmm_arena *arena, const struct gmm_sleep_opts *theirs)
{
	struct gmm_sleep_opts opts = {};
	int ret = read_opts(&opts, theirs) ?: sleep_begin(arena);

	if (ret)
		return ret;
	ret = sleep_end(arena,
			arena->asleep ? discard_more(arena, &opts) : fall_asleep(arena, &opts));
	return ret ? fail_in(ret, "cannot put the arena to sleep") : 0;
}

static int mark_discarded(struct gmm_arena *arena)
{
	VEC(struct command) fills = {};
	int ret = 0;

	for_each_extent(extent, &arena->sleep->extents) {
		for (uint64_t at = extent->start;
		     extent->contents == GMM_DISCARD && at < extent->end && !ret;) {
			const uint64_t words = at % 8 ? 0 : (extent->end - at) / 8;
			const struct command fill = {
				COMMAND_FILL, words ?: 1, (char *)(uintptr_t)at,
				.fill = { words ? SCAN_MARK : (uint8_t)(SCAN_MARK >> at % 8 * 8),
					  words ? 8 : 1 }
			};

			ret = vec_push(&fills, fill);
			at += fill.count * fill.fill.width;
		}
	}
	if (!ret)
		ret = device_run(arena->gmm->device, fills.at, fills.count);
	free(fills.at);
	return ret;
}

static int wake_up(struct gmm_arena *arena)
{
	struct sleep_state *state = arena->sleep;
	int ret;

	ret = with_reclaim(arena->gmm, GMM_DEVICE, 0, arena_remap(arena));
	/* Only now: what was freed before the remap has no memory. */
	sleep_prune_extents(&state->extents);
	if (!ret)
		ret = sleep_copy(arena, true);
	if (!ret)
		ret = sleep_reload(arena) ?: mark_discarded(arena) ?: sleep_register_all(arena);
	if (ret) {
		sleep_deregister_all(arena);
		arena_unmap(arena);
		return fail_in(ret, "cannot wake the arena, which stays asleep");
	}
	close_checkpoint(state);
	sleep_trim_backups(arena, false);
	arena->generation++;
	arena->asleep = false;
	return 0;
}

int gmm_arena_wake(struct gmm_arena *arena)
{
	return sleep_begin(arena) ?: sleep_end(arena, arena->asleep ? wake_up(arena) : 0);
}

int gmm_arena_check(struct gmm_arena *arena)
{
	const struct arena_read all = { arena, 0, UINT64_MAX, true };

	return sleep_begin(arena) ?:
		       sleep_end(arena, sleep_check_awake(arena) ?: unwritten_check(&all, 1));
}

/* It does not take sleep_lock, so that a finalizer can call it at any time. */
int gmm_arena_declare(struct gmm_arena *arena, const void *addr, size_t size)
{
	const uint64_t start = (uintptr_t)addr;
	int ret = check_arena(arena);

	if (ret)
		return ret;
	if (!addr)
		return unwritten_remove(arena, 0, UINT64_MAX);
	if (!arena_has(arena, start) || size > arena->segment->span.end - start)
		return fail(-EINVAL, "%zu bytes at %p are not in the arena", size, addr);
	return unwritten_remove(arena, start, start + size);
}

int gmm_arena_pin_backups(struct gmm_arena *arena, const struct gmm_sleep_opts *theirs)
{
	struct gmm_sleep_opts opts = {};
	int ret = read_opts(&opts, theirs) ?: sleep_begin(arena);
	extent_vec extents = {};

	if (ret)
		return ret;
	ret = sleep_find_extents(arena, &opts, &extents) ?:
		      sleep_assign_backups(arena, &extents, true);
	sleep_free_extents(&extents);
	return sleep_end(arena, ret);
}

int gmm_arena_release_backups(struct gmm_arena *arena)
{
	int ret = sleep_begin(arena);

	if (ret)
		return ret;
	ret = sleep_check_awake(arena);
	if (!ret)
		release_backups(arena);
	return sleep_end(arena, ret);
}

int gmm_arena_query(struct gmm_arena *arena, struct gmm_arena_info *theirs)
{
	struct gmm_arena_info info = {};
	int ret = sleep_begin(arena);

	if (ret)
		return ret;
	info.generation = arena->generation;
	info.mapped =
		with_lock(&arena->gmm->pools[GMM_DEVICE]->reserve_lock, arena->segment->bytes);
	info.backups = arena->sleep->backup_bytes;
	info.copied = arena->sleep->copied;
	info.in_checkpoint = arena->sleep->in_checkpoint;
	info.asleep = arena->asleep;
	return sleep_end(arena, info_write(theirs, &info));
}
