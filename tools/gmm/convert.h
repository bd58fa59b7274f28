/* SPDX-License-Identifier: MIT */
#ifndef GMM_CONVERT_H
#define GMM_CONVERT_H

#include <limits.h>

#include "cli.h"

struct target {
	char path[PATH_MAX]; /* for the writer */
	bool in_folder; /* DST is a folder, or is to be made one */
	bool keeps_name; /* @path is a file in it, named as the source's */
};

/* Returns the exit status. */
int target_choose(struct target *target, const struct args *args,
		  const struct gmm_checkpoint *source);

/* What a conversion writes. It points into the source, whose indices its entries have. */
struct plan {
	struct gmm_writer_entry *entries;
	size_t count;
	const char **metadata;
	uint64_t bytes_in, bytes_out;
};

/* Returns the exit status. @plan starts as all zeroes, and is released also after a failure. */
int plan_make(struct plan *plan, const struct gmm_checkpoint *source, uint32_t dtype,
	      bool is_model);
void plan_release(struct plan *plan);

/* Copies the files that go with a model's weights, and adds their names to @copied. */
int copy_model_files(const char *from, const char *to, uint32_t dtype, json_t *copied);

#endif /* GMM_CONVERT_H */
