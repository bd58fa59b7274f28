// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

/* Each tensor that has bytes of its own is verified, unchecked or ignored. */
struct tally {
	size_t tensors, verified, unchecked, ignored;
	uint64_t bytes;
};

static struct tally count(const struct gmm_checkpoint *checkpoint)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	struct tally tally = {};

	for (; !gmm_checkpoint_entry(checkpoint, tally.tensors, &entry); tally.tensors++) {
		if ((entry.view_of && !(entry.flags & GMM_ENTRY_COPY)) || !entry.bytes)
			continue;
		tally.bytes += entry.bytes;
		if (entry.flags & GMM_ENTRY_REWRITTEN)
			tally.ignored++;
		else if (entry.flags & GMM_ENTRY_CHECKSUMS)
			tally.verified++;
		else
			tally.unchecked++;
	}
	return tally;
}

static void print_verdict(const struct tally *t)
{
	printf("%zu tensor%s, %s: the structure is sound\n", t->tensors, plural(t->tensors),
	       size_of(t->bytes));
	if (t->verified)
		printf("the checksums of %zu tensor%s match\n", t->verified, plural(t->verified));
	if (t->unchecked)
		printf("no checksums for %zu tensor%s, so damage there would not show; "
		       "\"gmm convert\" adds them\n",
		       t->unchecked, plural(t->unchecked));
	if (t->ignored)
		printf("the checksums of %zu tensor%s were ignored: another tool has rewritten "
		       "the file, so damage there would not show; \"gmm convert\" renews them\n",
		       t->ignored, plural(t->ignored));
}

static int report(const struct args *args, const struct tally *t)
{
	int status = EXIT_SUCCESS;

	if (args->json)
		status = print_json(json_pack(
			"{s:I, s:I, s:I, s:I, s:I}", "tensors", (json_int_t)t->tensors, "bytes",
			(json_int_t)t->bytes, "verified", (json_int_t)t->verified, "unchecked",
			(json_int_t)t->unchecked, "ignored", (json_int_t)t->ignored));
	else
		print_verdict(t);
	if (args->strict && (t->unchecked || t->ignored))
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
		struct tally tally = count(checkpoint);

		progress_end();
		status = report(args, &tally);
	}
	gmm_close(gmm);
	gmm_checkpoint_close(checkpoint);
	return status;
}
