// SPDX-License-Identifier: MIT
/* gmm verify: checks a checkpoint's structure and checksums. */
#include "cli.h"

/* Each tensor that has bytes of its own is verified, unchecked or ignored. */
struct counts {
	size_t tensors, verified, unchecked, ignored;
	size_t by_crc; /* of the verified */
	uint64_t bytes;
};

static struct counts count_tensors(const struct gmm_checkpoint *checkpoint)
{
	struct counts counts = {};

	for_each_entry(checkpoint, i, entry) {
		counts.tensors++;
		if ((!counts_as_data(checkpoint, &entry) && !(entry.flags & GMM_ENTRY_COPY)) ||
		    !entry.bytes)
			continue;
		counts.bytes += entry.bytes;
		if (entry.flags & GMM_ENTRY_REWRITTEN)
			counts.ignored++;
		else if (entry.flags & (GMM_ENTRY_CHECKSUMS | GMM_ENTRY_CRC32))
			counts.verified++;
		else
			counts.unchecked++;
		counts.by_crc += !!(entry.flags & GMM_ENTRY_CRC32);
	}
	return counts;
}

static void print_counts(const struct counts *c)
{
	printf("%zu tensor%s, %s: the structure is valid\n", c->tensors, plural(c->tensors),
	       size_of(c->bytes));
	if (c->verified)
		printf("the checksums of %zu tensor%s match\n", c->verified, plural(c->verified));
	if (c->by_crc)
		printf("%zu tensor%s only a zip CRC, which loads do not check; \"gmm convert\" adds checksums that they do\n",
		       c->by_crc, c->by_crc == 1 ? " has" : "s have");
	if (c->unchecked)
		printf("no checksums for %zu tensor%s, so damage there is not detected; "
		       "\"gmm convert\" adds them\n",
		       c->unchecked, plural(c->unchecked));
	if (c->ignored)
		printf("the checksums of %zu tensor%s were ignored: another tool has rewritten "
		       "the file, so damage there is not detected; \"gmm convert\" renews them\n",
		       c->ignored, plural(c->ignored));
}

static int report(const struct args *args, const struct counts *c)
{
	int status = EXIT_SUCCESS;

	if (args->json)
		status = print_json(json_pack(
			"{s:I, s:I, s:I, s:I, s:I}", "tensors", (json_int_t)c->tensors, "bytes",
			(json_int_t)c->bytes, "verified", (json_int_t)c->verified, "unchecked",
			(json_int_t)c->unchecked, "ignored", (json_int_t)c->ignored));
	else
		print_counts(c);
	if (args->strict && (c->unchecked || c->ignored))
		return complain("%s: --strict needs checksums for every tensor", args->operands[0]);
	return status;
}

int cmd_verify(const struct args *args)
{
	struct gmm_checkpoint *checkpoint = NULL;
	struct gmm *gmm = NULL;
	int status;

	progress_begin("verifying");
	if (gmm_checkpoint_open(args->operands[0], &checkpoint) || gmm_open(HOST_ONLY, &gmm) ||
	    gmm_checkpoint_verify(gmm, checkpoint,
				  GMM_OPTS(gmm_load_opts, .progress = progress_show))) {
		status = report_failure();
	} else {
		struct counts counts = count_tensors(checkpoint);

		progress_end();
		status = report(args, &counts);
	}
	gmm_close(gmm);
	gmm_checkpoint_close(checkpoint);
	return status;
}
