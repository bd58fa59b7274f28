// SPDX-License-Identifier: MIT
/* gmm ls: lists a checkpoint's tensors and metadata. */
#include <errno.h>

#include "cli.h"

#define SHAPE_COLUMN 20
#define VALUE_COLUMNS 72

/* The library's own keys are long, and mean nothing to a reader. */
static bool is_shown(const struct args *args, const char *key)
{
	return args->all || strncmp(key, "gmm.", 4) != 0 || !strcmp(key, "gmm.unsupported");
}

static void print_metadata(const struct args *args, const struct gmm_checkpoint *checkpoint)
{
	char start[VALUE_COLUMNS + 1];
	const char *key, *value;
	size_t length, shown = 0;

	for (size_t i = 0; !gmm_checkpoint_metadata(checkpoint, i, &key, &value, &length); i++) {
		bool cut = gmm_escape(start, sizeof(start), value) >= sizeof(start) && !args->all;

		if (!is_shown(args, key))
			continue;
		printf("%s  ", shown++ ? "" : "METADATA\n");
		print_escaped(stdout, key);
		fputs(": ", stdout);
		print_escaped(stdout, cut ? start : value);
		if (cut || strlen(value) < length)
			printf("... (%s)", size_of(length));
		putchar('\n');
	}
	if (shown)
		putchar('\n');
}

static void print_table(const struct gmm_checkpoint *checkpoint)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	uint64_t total = 0;
	size_t count;

	printf("%-11s %-*s %10s  %s\n", "DTYPE", SHAPE_COLUMN, "SHAPE", "SIZE", "NAME");
	for (count = 0; !gmm_checkpoint_entry(checkpoint, count, &entry); count++) {
		int width = 0;

		printf("%-11s [", gmm_dtype_name(entry.dtype));
		for (uint32_t i = 0; i < entry.ndim; i++)
			width += printf("%s%" PRId64, i ? ", " : "", entry.shape[i]);
		printf("]%*s %10s  ", width + 2 < SHAPE_COLUMN ? SHAPE_COLUMN - width - 2 : 0, "",
		       size_of(entry.bytes));
		print_escaped(stdout, entry.name);
		if (entry.view_of) {
			fputs(entry.flags & GMM_ENTRY_TIED ? ", tied to " : ", a view of ", stdout);
			print_escaped(stdout, entry.view_of);
		}
		if (counts_as_data(checkpoint, &entry) || (entry.flags & GMM_ENTRY_COPY))
			total += entry.bytes;
		putchar('\n');
	}
	printf("%zu tensor%s, %s\n", count, plural(count), size_of(total));
}

static json_t *entry_json(const struct gmm_entry *entry)
{
	json_t *shape = json_array();

	for (uint32_t i = 0; i < entry->ndim; i++)
		append_json(shape, json_integer(entry->shape[i]));
	return json_pack("{s:s, s:s, s:o, s:I, s:s*}", "name", entry->name, "dtype",
			 gmm_dtype_name(entry->dtype), "shape", shape, "bytes",
			 (json_int_t)entry->bytes, "view_of", entry->view_of);
}

static json_t *checkpoint_json(const struct args *args, const struct gmm_checkpoint *checkpoint)
{
	json_t *tensors = json_array(), *metadata = json_object();
	const char *key, *value;
	size_t length;

	for_each_entry(checkpoint, i, entry)
		append_json(tensors, entry_json(&entry));
	for (size_t i = 0; !gmm_checkpoint_metadata(checkpoint, i, &key, &value, &length); i++)
		if (is_shown(args, key))
			set_json(metadata, key, json_stringn(value, length));
	return json_pack("{s:o, s:o}", "tensors", tensors, "metadata", metadata);
}

int cmd_ls(const struct args *args)
{
	struct gmm_checkpoint *checkpoint;
	int status = EXIT_SUCCESS;

	if (gmm_checkpoint_open(args->operands[0], &checkpoint))
		return report_failure();
	/* A possibly damaged header from release 1.0 still opens. Only a read reports it. */
	if (gmm_checkpoint_read(checkpoint, 0, 0, NULL, 0, 0) == -EBADMSG) {
		status = report_failure();
	} else if (args->json) {
		status = print_json(checkpoint_json(args, checkpoint));
	} else {
		print_metadata(args, checkpoint);
		print_table(checkpoint);
	}
	gmm_checkpoint_close(checkpoint);
	return status;
}
