// SPDX-License-Identifier: MIT
/* Tells the user of the tensors that a file has and gmm cannot represent. */
#include <stdio.h>
#include <string.h>

#include "checkpoint/checkpoint.h"

#define NAMED_AT_MOST 8

/* Returns the length of the text, which it writes unless @text is NULL. */
static size_t print_lines(const struct gmm_checkpoint *checkpoint, char *text, size_t size)
{
	size_t length = 0;

	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		const struct metadata *map = &checkpoint->shards[i].unsupported;

		for (size_t k = 0; k < map->pairs.count; k++)
			length += snprintf(text ? text + length : NULL, text ? size - length : 0,
					   "\"%s\" is %s\n", map->pairs.at[k].key,
					   map->pairs.at[k].value);
	}
	return length;
}

int checkpoint_list_unsupported(struct gmm_checkpoint *checkpoint)
{
	const size_t length = print_lines(checkpoint, NULL, 0);

	if (!length)
		return 0;
	checkpoint->unsupported = malloc(length + 1);
	if (!checkpoint->unsupported)
		return no_memory();
	print_lines(checkpoint, checkpoint->unsupported, length + 1);
	checkpoint->unsupported[length - 1] = '\0';
	return 0;
}

int checkpoint_check_complete(const struct gmm_checkpoint *checkpoint)
{
	size_t count = 0;

	if (!checkpoint->unsupported)
		return 0;
	error_set("gmm cannot represent all that it holds");
	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		const struct metadata *map = &checkpoint->shards[i].unsupported;

		for (size_t k = 0; k < map->pairs.count; k++)
			if (++count <= NAMED_AT_MOST)
				error_append("%s \"%.120s\" is %s", count > 1 ? ";" : ":",
					     map->pairs.at[k].key, map->pairs.at[k].value);
	}
	if (count > NAMED_AT_MOST)
		error_append("; and %zu more", count - NAMED_AT_MOST);
	error_append(". Load the other tensors by name, or the file with PyTorch");
	return -EOPNOTSUPP;
}

int checkpoint_fail_missing(const struct gmm_checkpoint *checkpoint, const char *name)
{
	for (size_t i = 0; checkpoint->unsupported && i < checkpoint->nr_shards; i++) {
		const struct metadata_pair *pair =
			metadata_find(&checkpoint->shards[i].unsupported, name);

		if (pair)
			return fail(-ENOENT, "\"%s\" is %s, which gmm cannot represent", name,
				    pair->value);
	}
	return fail(-ENOENT, "it has no tensor named \"%s\"", name);
}
