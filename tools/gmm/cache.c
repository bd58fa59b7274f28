// SPDX-License-Identifier: MIT
/* gmm cache add, ls, prune and rm, which manage the shared cache. */
#include <time.h>
#include <unistd.h>

#include "cli.h"

struct listing {
	const struct args *args;
	json_t *entries;
	size_t count;
	uint64_t bytes;
};

static const char *state_of(const struct gmm_shared_entry *entry)
{
	if (entry->stale)
		return "stale";
	return entry->attached ? "attached" : "idle";
}

static void print_row(const struct gmm_shared_entry *entry, bool first)
{
	time_t used = entry->last_used;
	char when[32] = "";
	struct tm tm;

	if (first)
		printf("%10s %8s  %-7s  %-8s  %-16s  %s\n", "SIZE", "TENSORS", "CAST", "STATE",
		       "USED", "SOURCE");
	if (localtime_r(&used, &tm))
		strftime(when, sizeof(when), "%F %R", &tm);
	print_line("%10s %8zu  %-7s  %-8s  %-16s  %s", size_of(entry->bytes),
		   (size_t)entry->tensors, entry->dtype ? gmm_dtype_name(entry->dtype) : "-",
		   state_of(entry), when, entry->source);
	if (!entry->device)
		return;
	printf("%21s", "");
	print_escaped(stdout, entry->device);
	for (size_t i = 0; i < entry->nr_holders; i++)
		printf("%s%" PRIu32, i ? ", " : ", held by ", entry->holders[i]);
	putchar('\n');
}

static json_t *entry_json(const struct gmm_shared_entry *entry)
{
	json_t *json = json_pack(
		"{s:o, s:s?, s:I, s:I, s:I, s:b, s:b}", "source", path_json(entry->source), "dtype",
		gmm_dtype_name(entry->dtype), "tensors", (json_int_t)entry->tensors, "bytes",
		(json_int_t)entry->bytes, "last_used", (json_int_t)entry->last_used, "attached",
		entry->attached, "stale", entry->stale);

	if (entry->device) {
		json_t *holders = or_exit(json_array());

		for (size_t i = 0; i < entry->nr_holders; i++)
			append_json(holders, json_integer(entry->holders[i]));
		set_json(json, "device", path_json(entry->device));
		set_json(json, "holders", holders);
	}
	return json;
}

static void add_row(void *arg, const struct gmm_shared_entry *entry)
{
	struct listing *listing = arg;

	if (listing->args->json)
		append_json(listing->entries, entry_json(entry));
	else
		print_row(entry, !listing->count);
	listing->count++;
	listing->bytes += entry->bytes;
}

/* Prints the total after @prefix, or the error if the library's call returned one in @ret. */
static int finish_listing(struct listing *listing, int ret, const char *prefix)
{
	int status = EXIT_SUCCESS;

	if (ret)
		status = report_failure();
	else if (listing->args->json)
		status = print_json(json_pack("{s:O, s:I}", "entries", listing->entries, "bytes",
					      (json_int_t)listing->bytes));
	else
		printf("%s%zu %s, %s\n", prefix, listing->count,
		       listing->count == 1 ? "entry" : "entries", size_of(listing->bytes));
	json_decref(listing->entries);
	return status;
}

int cmd_cache_ls(const struct args *args)
{
	struct listing listing = { args, json_array() };

	return finish_listing(&listing, gmm_shared_list(SHARED_OPTS(args), add_row, &listing), "");
}

int cmd_cache_prune(const struct args *args)
{
	struct listing listing = { args, json_array() };

	return finish_listing(&listing, gmm_shared_prune(SHARED_OPTS(args), add_row, &listing),
			      "evicted ");
}

int cmd_cache_rm(const struct args *args)
{
	const char *path = args->operands[0];
	struct listing listing = { args };

	if (!path == !args->all)
		return usage_error("name either one checkpoint or --all");
	listing.entries = json_array();
	return finish_listing(&listing,
			      gmm_shared_remove(path, SHARED_OPTS(args), add_row, &listing),
			      "evicted ");
}

static int add(const struct args *args, struct gmm *gmm, uint32_t flags)
{
	struct gmm_shared_info info = { .size = sizeof(info) };
	struct gmm_list *list;
	bool added;

	progress_begin("caching");
	if (gmm_shared_load(gmm, args->operands[0],
			    GMM_OPTS(gmm_load_opts, .flags = args->load_flags, .dtype = args->dtype,
				     .progress = progress_show),
			    SHARED_OPTS(args, .flags = GMM_SHARED_REQUIRE | flags), &list) ||
	    gmm_shared_query(list, &info))
		return report_failure();
	progress_end();

	added = info.outcome == GMM_SHARED_ADDED;
	if (args->json)
		return print_json(json_pack("{s:b, s:I, s:I}", "added", added, "tensors",
					    (json_int_t)list->count, "bytes",
					    (json_int_t)info.bytes));
	printf("%zu tensor%s, %s: %s\n", list->count, plural(list->count), size_of(info.bytes),
	       added ? "added" : "already cached");
	return EXIT_SUCCESS;
}

/* A thread of the driver may get the signal, so pause() might not return. */
static void hold_until_signal(struct gmm *gmm)
{
	gmm_pool_reclaim(gmm, GMM_HOST);
	gmm_pool_reclaim(gmm, GMM_DEVICE);
	fflush(stdout);
	while (!caught_signal())
		usleep(200000);
}

int cmd_cache_add(const struct args *args)
{
	const bool on_device = args->device && strcmp(args->device, "host") != 0;
	struct gmm *gmm;
	int status;

	if (gmm_open(on_device ? GMM_OPTS(gmm_opts, .device = args->device,
					  .flags = GMM_OPEN_NO_MODULE) :
				 HOST_ONLY,
		     &gmm))
		return report_failure();
	catch_signals();
	status = add(args, gmm, on_device ? GMM_SHARED_DEVICE : 0);
	if (on_device && !status)
		hold_until_signal(gmm);
	gmm_close(gmm);
	return status;
}
