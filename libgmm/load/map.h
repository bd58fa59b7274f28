/* SPDX-License-Identifier: MIT */
/*
 * Host storage that is a copy-on-write mapping of a checkpoint's file.
 *
 * Each mapped load has its own mapping, so a write to one result never shows in another.
 */
#ifndef LOAD_MAP_H
#define LOAD_MAP_H

#include "load/request.h"

/* A mapped range of one source, which the storages in it share. */
struct mapping {
	struct source *source;
	char *addr;
	uint64_t offset, size; /* in the source */
	_Atomic size_t refs;
};

/*
 * Returns whether the request can be a view of its source's data in a mapping. If so, sets
 * *@tensor to its layout there, and *@start and *@end to the bytes of that data which it spans.
 */
bool map_layout(const struct load_request *request, struct gmm_tensor *tensor, uint64_t *start,
		uint64_t *end);

/* Maps the bytes of @source from @start to @end. The caller has one reference. */
int map_open(struct source *source, uint64_t start, uint64_t end, struct mapping **out);
void map_put(struct mapping *mapping);

/* Returns where the entry's data starts. Only the part that was asked for is mapped. */
static inline char *map_address(const struct mapping *mapping, const struct entry *entry)
{
	return (char *)((uintptr_t)mapping->addr + entry->offset - mapping->offset);
}

/* Makes the page tables of a mapped target, and returns true, if it is in the page cache. */
bool map_prefault_warm(const struct read_target *target);

/* Makes a storage of the entry's data from @start to @end, which no other storage may overlap. */
int map_create_storage(struct gmm *gmm, struct mapping *mapping, const struct entry *entry,
		       uint64_t start, uint64_t end, gmm_id *out);

#endif /* LOAD_MAP_H */
