// SPDX-License-Identifier: MIT
/*
 * gmm trace replay: performs a trace's allocations and frees, on a new pool for each device.
 *
 * Each storage is filled with its own 64-bit stamp when it is allocated, and read back in full when
 * it is freed. If two overlap while live, the older one has lost its stamp by then.
 */
#include <errno.h>

#include "trace.h"

/* How many words are read back from a GPU at once. */
#define STAGING_WORDS (1 << 21)
/* Odd, so that no two storages get the same stamp and none gets 0. */
#define STAMP_STEP 0x9e3779b97f4a7c15

static const char note[] = "This replays the trace's storage, not its operators.";

struct replay_stats {
	uint64_t storages, stamped, peak, reserved;
	double seconds, pool_seconds;
};

struct free_event {
	uint64_t moment;
	size_t index;
};

struct replay {
	const struct gmm_trace *trace;
	gmm_id *ids; /* by index in the trace */
	struct free_event *frees; /* of the device's storages, in time order */
	uint64_t total, done; /* for the progress bar */
	char backend[32];
	bool stamps; /* if false, no storage's memory is touched */

	struct gmm *gmm;
	struct gmm_stream *stream;
	enum gmm_place place;
	gmm_id staging; /* a host buffer, if the CPU cannot read @place */
	struct replay_stats stats;
};

static bool get_storage(const struct replay *r, size_t index, struct gmm_traced_storage *storage)
{
	storage->size = sizeof(*storage);
	return !gmm_trace_storage(r->trace, index, storage);
}

/* The pool rounds sizes up further than this, so whole words cost nothing. */
static uint64_t words_of(const struct gmm_traced_storage *storage)
{
	return (storage->bytes - 1) / sizeof(uint64_t) + 1;
}

static struct gmm_tensor words_at(gmm_id id, uint64_t first, uint64_t count)
{
	return (struct gmm_tensor){ id, first * sizeof(uint64_t), GMM_U64, 1, { count }, { 1 } };
}

static uint64_t stamp_of(size_t index)
{
	return (index + 1) * STAMP_STEP;
}

/* gmm_fill() needs no host buffer. The sync keeps queued work from delaying a later free. */
static int apply_stamp(struct replay *r, size_t index, uint64_t words)
{
	struct gmm_tensor all = words_at(r->ids[index], 0, words);
	uint64_t stamp = stamp_of(index), *at;

	if (r->place == GMM_DEVICE)
		return gmm_fill(r->stream, &all, &stamp) ?: gmm_stream_sync(r->stream);
	if (gmm_address(r->gmm, all.id, (void **)&at))
		return -ESTALE;
	for (uint64_t i = 0; i < words; i++)
		at[i] = stamp;
	return 0;
}

static int allocate(struct replay *r, size_t index, const struct gmm_traced_storage *storage)
{
	uint64_t words = words_of(storage);
	size_t bytes = words > SIZE_MAX / sizeof(uint64_t) ? SIZE_MAX : words * sizeof(uint64_t);
	double start = now();

	if (gmm_alloc(r->gmm, bytes, GMM_OPTS(gmm_alloc_opts, .place = r->place), &r->ids[index]))
		return complain("storage %" PRIu64 ", at moment %" PRIu64 ": %s", storage->id,
				storage->first, gmm_last_error());
	r->stats.pool_seconds += now() - start;
	if (!r->stamps)
		return 0;
	r->stats.stamped += storage->bytes;
	return apply_stamp(r, index, words) ? report_failure() : 0;
}

/* Returns an address at which the CPU can read @part, or NULL on failure. */
static const uint64_t *read_back(struct replay *r, struct gmm_tensor part)
{
	struct gmm_tensor staging = words_at(r->staging, 0, part.shape[0]);
	void *base;

	if (r->staging) {
		if (gmm_copy(r->stream, &staging, &part) || gmm_stream_sync(r->stream))
			return NULL;
		part = staging;
	}
	if (gmm_address(r->gmm, part.id, &base))
		return NULL;
	return (const uint64_t *)((char *)base + part.offset);
}

static int report_overlap(const struct replay *r, const struct gmm_traced_storage *victim,
			  uint64_t word, uint64_t found)
{
	struct gmm_traced_storage other;

	for (size_t i = 0; get_storage(r, i, &other); i++)
		if (stamp_of(i) == found)
			return complain("two live storages overlap: %" PRIu64
					" has the stamp of %" PRIu64 " at byte %" PRIu64,
					victim->id, other.id, word * sizeof(found));
	return complain("storage %" PRIu64 " has lost its stamp at byte %" PRIu64, victim->id,
			word * sizeof(found));
}

static int check_stamp(struct replay *r, size_t index)
{
	struct gmm_traced_storage storage;
	uint64_t stamp = stamp_of(index), left;

	get_storage(r, index, &storage);
	for (uint64_t at = 0; (left = words_of(&storage) - at);) {
		uint64_t count = left < STAGING_WORDS ? left : STAGING_WORDS, bad = 0;
		const uint64_t *words = read_back(r, words_at(r->ids[index], at, count));

		if (!words)
			return report_failure();
		if (*words != stamp || memcmp(words, words + 1, (count - 1) * sizeof(stamp)) != 0) {
			while (bad < count - 1 && words[bad] == stamp)
				bad++;
			return report_overlap(r, &storage, at + bad, words[bad]);
		}
		at += count;
	}
	return 0;
}

static int release(struct replay *r, size_t index)
{
	double start;

	if (r->stamps && check_stamp(r, index))
		return EXIT_FAILURE;
	start = now();
	if (gmm_free(r->gmm, r->ids[index]))
		return report_failure();
	r->stats.pool_seconds += now() - start;
	return 0;
}

static int by_moment(const void *left, const void *right)
{
	const struct free_event *a = left, *b = right;

	return compare(a->moment, b->moment) ?: compare(a->index, b->index);
}

static int replay_events(struct replay *r, size_t device)
{
	const struct free_event *next_free = r->frees, *end;
	struct gmm_traced_storage storage;
	int status = 0;
	double start;

	for (size_t i = 0; get_storage(r, i, &storage); i++)
		if (storage.device == device)
			r->frees[r->stats.storages++] = (struct free_event){ storage.last, i };
	qsort(r->frees, r->stats.storages, sizeof(*r->frees), by_moment);
	end = next_free + r->stats.storages;

	start = now();
	for (size_t i = 0; !status && get_storage(r, i, &storage); i++) {
		if (storage.device != device)
			continue;
		for (; !status && next_free->moment < storage.first; next_free++)
			status = release(r, next_free->index);
		if (!status)
			status = allocate(r, i, &storage);
		progress_show(NULL, r->done += storage.bytes, r->total);
	}
	for (; !status && next_free < end; next_free++)
		status = release(r, next_free->index);
	r->stats.seconds = now() - start;
	return status;
}

/* Replaces the context, so that each device gets an empty pool. */
static int open_backend(struct replay *r, const char *name)
{
	struct gmm_info info = { .size = sizeof(info) };

	gmm_close(r->gmm);
	r->gmm = NULL;
	r->staging = 0;
	if (gmm_open(GMM_OPTS(gmm_opts, .device = name), &r->gmm) || gmm_query(r->gmm, &info) ||
	    gmm_stream_create(r->gmm, NULL, &r->stream))
		return report_failure();
	snprintf(r->backend, sizeof(r->backend), "%s", info.device);
	return 0;
}

static int replay_device(struct replay *r, size_t device, const struct gmm_traced_figures *figures)
{
	struct gmm_pool_info pool = { .size = sizeof(pool) };

	r->stats = (struct replay_stats){ .peak = figures->peak_bytes };
	r->place = strcmp(figures->device, "cpu") ? GMM_DEVICE : GMM_HOST;
	if (r->place == GMM_DEVICE && strcmp(r->backend, "host") != 0 &&
	    gmm_alloc(r->gmm, STAGING_WORDS * sizeof(uint64_t), NULL, &r->staging))
		return report_failure();
	if (replay_events(r, device))
		return EXIT_FAILURE;
	if (gmm_pool_query(r->gmm, r->place, &pool))
		return report_failure();
	r->stats.reserved = pool.peak_reserved;
	return 0;
}

static void add_stats(struct replay_stats *sum, const struct replay_stats *t)
{
	sum->storages += t->storages;
	sum->stamped += t->stamped;
	sum->peak += t->peak;
	sum->reserved += t->reserved;
	sum->seconds += t->seconds;
	sum->pool_seconds += t->pool_seconds;
}

/* Returns the fraction of the peak reserved memory that the live peak did not need. */
static double fragmentation(const struct replay_stats *t)
{
	return t->reserved ? 1 - (double)t->peak / t->reserved : 0;
}

static json_t *stats_json(const struct replay_stats *t, const char *device)
{
	return json_pack("{s:o, s:I, s:I, s:I, s:I, s:f, s:f, s:f}", "device", path_json(device),
			 "storages", (json_int_t)t->storages, "stamped_bytes",
			 (json_int_t)t->stamped, "peak_bytes", (json_int_t)t->peak,
			 "peak_reserved_bytes", (json_int_t)t->reserved, "fragmentation",
			 fragmentation(t), "seconds", t->seconds, "pool_seconds", t->pool_seconds);
}

static int report_json(const struct replay *r, const struct replay_stats *stats, size_t count)
{
	json_t *json = stats_json(&stats[count], r->backend), *devices = json_array();

	for (size_t i = 0; i < count; i++)
		append_json(devices, stats_json(&stats[i], figures_of(r->trace, i).device));
	set_json(json, "devices", devices);
	set_json(json, "note", json_string(note));
	return print_json(json);
}

static void print_row(const struct replay_stats *t, const char *name)
{
	print_line("%9" PRIu64 " %11s %14s %13.1f%% %9.3f %12.3f  %s", t->storages,
		   size_of(t->peak), size_of(t->reserved), 100 * fragmentation(t), t->seconds,
		   t->pool_seconds, name);
}

static int report_text(const struct replay *r, const struct replay_stats *stats, size_t count)
{
	printf("%9s %11s %14s %14s %9s %12s  %s\n", "storages", "live peak", "peak reserved",
	       "fragmentation", "seconds", "in the pool", "device");
	for (size_t i = 0; i < count; i++)
		print_row(&stats[i], figures_of(r->trace, i).device);
	if (count != 1)
		print_row(&stats[count], "(sum)");
	if (r->stamps)
		printf("Stamped and checked %s on %s: no two live storages overlapped.\n",
		       size_of(stats[count].stamped), r->backend);
	else
		printf("Stamped nothing on %s: overlaps were not looked for.\n", r->backend);
	puts(note);
	return EXIT_SUCCESS;
}

/* @stats has an entry for each of the @count devices, and then their sum. */
static int replay_all(struct replay *r, const struct args *args, struct replay_stats *stats,
		      size_t count)
{
	struct gmm_traced_figures figures = { .size = sizeof(figures) };
	struct gmm_traced_storage storage;
	int status = open_backend(r, args->device);

	for (size_t i = 0; get_storage(r, i, &storage); i++)
		r->total += storage.bytes;
	progress_begin("replaying");
	for (size_t i = 0; !status && !gmm_trace_figures(r->trace, i, &figures); i++) {
		if (i)
			status = open_backend(r, args->device);
		if (!status)
			status = replay_device(r, i, &figures);
		stats[i] = r->stats;
		add_stats(&stats[count], &r->stats);
	}
	progress_end();
	gmm_close(r->gmm);
	if (status)
		return status;
	return args->json ? report_json(r, stats, count) : report_text(r, stats, count);
}

static int replay(const struct args *args, const struct gmm_trace *trace)
{
	const size_t storages = figures_of(trace, GMM_TRACE_ALL_DEVICES).storages;
	const size_t devices = info_of(trace).devices;
	struct replay_stats *stats = or_exit(calloc(devices + 1, sizeof(*stats)));
	struct replay r = { trace, or_exit(calloc(storages + 1, sizeof(*r.ids))),
			    or_exit(calloc(storages + 1, sizeof(*r.frees))),
			    .stamps = !(args->load_flags & GMM_LOAD_NO_VERIFY) };
	int status = replay_all(&r, args, stats, devices);

	free(stats);
	free(r.frees);
	free(r.ids);
	return status;
}

int cmd_trace_replay(const struct args *args)
{
	/* It may name the file that is being replayed, which a recording would truncate. */
	unsetenv("GMM_TRACE");
	return with_trace(args, GMM_TRACE_NO_PLAN, replay);
}
