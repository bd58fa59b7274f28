// SPDX-License-Identifier: MIT
/*
 * Finds what a foreign graph points at. Any aligned word of a kernel's arguments may be a pointer.
 * That is a reason to check memory, to copy it or to refuse, but never to patch the word.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "context/peers.h"
#include "graph/import/import.h"

/* No valid address is outside this range. */
#define LOWEST_POINTER ((uint64_t)1 << 16)
#define HIGHEST_POINTER ((uint64_t)1 << 57)

/* A pointer, and where it was found. */
struct found_pointer {
	uint64_t addr;
	size_t node;
	const char *part; /* of the node; NULL for its arguments */
	size_t offset;
	bool typed;
};

static void describe(const struct import *import, const struct found_pointer *s, const char *what)
{
	char part[48];

	snprintf(part, sizeof(part), "the argument at offset %zu", s->offset);
	error_set("%s: %s, %#" PRIx64 ", %s", node_name(&import->foreign, s->node),
		  s->part ? s->part : part, s->addr, what);
	if (!s->part)
		error_append("; if that is no pointer, name it among the ignored sites");
}

/* Records why the graph cannot be saved, unless an earlier reason is known. */
static void block_save(struct import *import, const struct found_pointer *s, const char *what)
{
	if (import->save_blocker.err)
		return;
	describe(import, s, what);
	error_save(&import->save_blocker, -EXDEV);
}

static bool in_arena(struct pointer_scan *scan, uint64_t addr)
{
	struct import *import = scan->import;

	if (!import->arena && !import->storages)
		import->arena = arena_at(scan->gmm, addr);
	return arena_has(import->arena, addr);
}

/* An adoption may be part of a larger array, so its whole allocation counts as its storage. */
static int locate_allocation(struct device *device, struct storage *s, struct captured_range *slot)
{
	const struct storage *owner = storage_owner(s);
	struct location location;
	int ret;

	slot->storage_start = (uintptr_t)owner->addr;
	slot->storage_end = slot->storage_start + owner->size;
	if (owner->block || owner->place != GMM_DEVICE)
		return 0;
	ret = device->memory->locate(device, slot->storage_start, &location);
	if (ret)
		return ret;
	slot->storage_start = location.start;
	slot->storage_end = max_u64(slot->storage_end, location.end);
	return 0;
}

static int locate_slot(struct pointer_scan *scan, size_t index)
{
	const struct gmm_tensor *tensor = &scan->list->tensors[index];
	struct storage *s;
	uint64_t extent, start;
	int ret = tensor_extent(tensor, &extent) ?: storage_get(scan->gmm, tensor->id, &s);

	if (ret)
		return ret;
	start = (uintptr_t)s->addr + tensor->offset;
	scan->slots[index] = (struct captured_range){ start, start + extent, .place = s->place };
	ret = storage_check_range(s, tensor->offset, extent);
	if (!ret)
		ret = locate_allocation(scan->gmm->device, s, &scan->slots[index]);
	storage_put(s);
	return ret;
}

static int by_start(const void *a, const void *b)
{
	return compare((*(struct captured_range *const *)a)->start,
		       (*(struct captured_range *const *)b)->start);
}

static const char *name_of_slot(const struct pointer_scan *scan, const struct captured_range *slot)
{
	return scan->list->names[slot - scan->slots];
}

static int locate_slots(struct pointer_scan *scan)
{
	for (size_t i = 0; i < scan->list->count; i++) {
		int ret = locate_slot(scan, i);

		if (ret)
			return fail_in(ret, "binding \"%s\"", scan->list->names[i]);
		if (scan->slots[i].start == scan->slots[i].end)
			continue;
		scan->sorted[scan->nr_sorted++] = &scan->slots[i];
		in_arena(scan, scan->slots[i].start);
	}
	qsort(scan->sorted, scan->nr_sorted, sizeof(struct captured_range *), by_start);
	for (size_t i = 1; i < scan->nr_sorted; i++)
		if (scan->sorted[i]->start < scan->sorted[i - 1]->end)
			return fail(-EINVAL,
				    "bindings \"%s\" and \"%s\" overlap; give one that covers both",
				    name_of_slot(scan, scan->sorted[i - 1]),
				    name_of_slot(scan, scan->sorted[i]));
	return 0;
}

/* Returns the index in @scan->sorted of the first slot that ends after @addr. */
static size_t first_slot_after(const struct pointer_scan *scan, uint64_t addr)
{
	return first_index(i, scan->nr_sorted, scan->sorted[i]->end > addr);
}

static struct captured_range *slot_at(const struct pointer_scan *scan, uint64_t addr)
{
	size_t i = first_slot_after(scan, addr);

	return i < scan->nr_sorted && scan->sorted[i]->start <= addr ? scan->sorted[i] : NULL;
}

static int add_reference(struct pointer_scan *scan, const struct referenced_memory *what)
{
	struct referenced_memory *ref = malloc(sizeof(*ref));
	int ret = ref ? vec_push(&scan->referenced, ref) : no_memory();

	if (ret) {
		free(ref);
		return ret;
	}
	*ref = *what;
	span_insert(&scan->referenced_tree, &ref->span);
	return 0;
}

/* Below the frontier, a pointer to the end of one array looks like one to a freed array. */
static bool was_never_used(const struct gmm_arena *arena, uint64_t addr)
{
	return arena_has(arena, addr) && addr >= arena->frontier;
}

static int check_freed(struct pointer_scan *scan, const struct found_pointer *s)
{
	/* A graph from a file passed this check when it was first imported. */
	if (!s->typed && (scan->import->storages || was_never_used(scan->import->arena, s->addr)))
		return 0;
	describe(scan->import, s, "points at memory that gmm has freed");
	return -ESTALE;
}

static int reference_storage(struct pointer_scan *scan, const struct found_pointer *s, gmm_id id)
{
	struct storage *storage;
	struct referenced_memory ref = { .id = id, .node = s->node };

	if (storage_get(scan->gmm, id, &storage))
		return check_freed(scan, s);
	ref.bytes = storage->size;
	ref.span.start = (uintptr_t)storage->addr;
	ref.span.end = ref.span.start + (storage->block ? storage->block->size : storage->size);
	ref.readonly = storage_is_readonly(storage);
	storage_put(storage);
	return add_reference(scan, &ref);
}

/* Adopting one byte is enough to detect that its allocation has been freed. */
static int reference_allocation(struct pointer_scan *scan, const struct found_pointer *s,
				const struct location *location, uint64_t byte)
{
	struct import *import = scan->import;
	struct referenced_memory ref = { { location->start, location->end },
					 .bytes = 1,
					 .node = s->node };
	int ret = vec_reserve(&import->adoptions, import->adoptions.count + 1);
	struct storage *storage;

	/* A graph with allocation nodes allocates and frees such memory by itself. */
	if (ret || import->foreign.allocates)
		return ret;
	ret = gmm_adopt(scan->gmm, (void *)(uintptr_t)byte, 1,
			GMM_OPTS(gmm_adopt_opts, .label = "other code's allocation"), &ref.id);
	if (ret)
		return ret == -EXDEV || ret == -EFAULT ? 0 : ret;
	import->adoptions.at[import->adoptions.count++] = ref.id;
	if (!storage_get(scan->gmm, ref.id, &storage)) {
		ref.readonly = storage_is_readonly(storage);
		storage_put(storage);
	}
	return add_reference(scan, &ref);
}

/*
 * One mapping holds many storages of another context, which are freed separately, so each is
 * adopted separately. Returns 1 if the address is in no pool of @peer.
 */
static int reference_peer(struct pointer_scan *scan, const struct found_pointer *s,
			  struct gmm *peer)
{
	struct location location = {};
	struct storage *storage;
	gmm_id id;
	int ret;

	if (!pool_find_owner(peer, (void *)(uintptr_t)s->addr, 1, &id))
		return 1;
	if (storage_get(peer, id, &storage))
		return check_freed(scan, s);
	location.start = (uintptr_t)storage->addr;
	location.end = location.start + storage->block->size;
	ret = storage->size ? reference_allocation(scan, s, &location, location.start) : 0;
	storage_put(storage);
	return ret;
}

static int reference_peers(struct pointer_scan *scan, const struct found_pointer *s)
{
	struct gmm *peer;
	int ret = 1;

	for_each_peer(peer, scan->gmm) {
		ret = reference_peer(scan, s, peer);
		if (ret <= 0)
			break;
	}
	peers_put(peer);
	return ret;
}

static int follow_outside(struct pointer_scan *scan, const struct found_pointer *s, bool known)
{
	struct device *device = scan->gmm->device;
	struct location location;
	uint64_t offset;
	gmm_id id;
	int ret = device->memory->locate(device, s->addr, &location);

	if (ret)
		return ret;
	if (location.kind == MEMORY_DEVICE)
		block_save(scan->import, s, "points outside the arena; allocate that memory there");
	else if (location.kind == MEMORY_PINNED && !s->typed)
		block_save(scan->import, s,
			   "points at host memory, which would be at another address after a load");
	else if (location.kind == MEMORY_PINNED)
		block_save(scan->import, s, "is pinned memory that no binding covers");
	else if (s->typed)
		block_save(scan->import, s, "is pageable memory that no binding covers");

	if (known || (location.kind == MEMORY_PAGEABLE && !s->typed))
		return 0;
	ret = reference_peers(scan, s);
	if (ret <= 0)
		return ret;
	if (location.kind == MEMORY_DEVICE)
		return reference_allocation(scan, s, &location, s->addr);
	if (gmm_lookup(scan->gmm, (void *)(uintptr_t)s->addr, &id, &offset))
		return 0;
	return reference_storage(scan, s, id);
}

/* Handles a pointer that binding cannot redirect. */
static int follow(struct pointer_scan *scan, const struct found_pointer *s)
{
	const struct captured_range *slot = slot_at(scan, s->addr);
	bool known = slot || span_find(scan->referenced_tree, NULL, s->addr, s->addr + 1);
	bool inside = in_arena(scan, s->addr);
	gmm_id owner;
	int ret = 0;

	/*
	 * In a graph from a file, a word that points elsewhere is left over from another process.
	 */
	if (!inside && scan->import->storages)
		return 0;
	if (!known && pool_find_owner(scan->gmm, (void *)(uintptr_t)s->addr, 1, &owner)) {
		ret = reference_storage(scan, s, owner);
		known = true;
	}
	if (!ret && !slot)
		ret = vec_push(&scan->import->pointers, s->addr);
	if (ret)
		return ret;
	if (inside)
		return slot ? 0 :
			      vec_push(&scan->import->unbound_pointers,
				       (struct unbound_pointer){ s->addr, s->node });
	if (slot && slot->place == GMM_HOST && !s->typed)
		block_save(scan->import, s,
			   "points at host memory, which would be at another address after a load");
	return known && scan->import->save_blocker.err ? 0 : follow_outside(scan, s, known);
}

static int scan_word(struct pointer_scan *scan, struct found_pointer *s, const void *word)
{
	const struct gmm_operator *call = scan->operator_of ? scan->operator_of[s->node] : NULL;

	memcpy(&s->addr, word, sizeof(s->addr));
	if (s->addr < LOWEST_POINTER || s->addr > HIGHEST_POINTER)
		return 0;
	if (call && !s->part && !import_operator_may_access(scan->opts->operators, call, s->addr))
		return 0;
	return vec_push(&scan->words, s->addr) ?: follow(scan, s);
}

/* Matches the full name, or as much of it as an error message quotes. */
static bool is_name_of(const char *given, const char *kernel)
{
	if (strlen(given) == KERNEL_NAME_QUOTED)
		return !strncmp(given, kernel, KERNEL_NAME_QUOTED);
	return !strcmp(given, kernel);
}

static bool is_ignored(const struct gmm_import_opts *opts, const char *kernel, size_t offset)
{
	for (size_t i = 0; i < opts->nr_ignored; i++)
		if (opts->ignored[i].offset == offset &&
		    is_name_of(opts->ignored[i].kernel, kernel))
			return true;
	return false;
}

static int scan_kernel(struct pointer_scan *scan, size_t index)
{
	const struct foreign *foreign = &scan->import->foreign;
	const struct foreign_node *node = &foreign->nodes.at[index];
	const struct foreign_attribute *window =
		foreign_find_attribute(&node->attributes, ATTRIBUTE_WINDOW);
	const char *name = foreign->functions.at[node->function].name;
	struct found_pointer s = { .node = index };
	int ret = 0;

	for (; s.offset + sizeof(s.addr) <= node->args_size && !ret; s.offset += sizeof(s.addr))
		if (!is_ignored(scan->opts, name, s.offset))
			ret = scan_word(scan, &s, node->args + s.offset);
	s.part = "its access policy window";
	return ret || !window ? ret : scan_word(scan, &s, window->value);
}

static int scan_operand(struct pointer_scan *scan, size_t index, size_t which)
{
	const struct foreign_node *node = &scan->import->foreign.nodes.at[index];
	const struct foreign_operand *operand = &node->operands[which];
	const struct found_pointer s = { operand->captured.addr, index,
					 which ? "its source" : "its destination", .typed = true };
	uint64_t extent = foreign_extent(node, operand);
	struct captured_range *slot = slot_at(scan, s.addr);
	int ret;

	if (!slot || extent > slot->end - s.addr) {
		for (size_t i = first_slot_after(scan, s.addr);
		     i < scan->nr_sorted &&
		     (scan->sorted[i]->start <= s.addr || scan->sorted[i]->start - s.addr < extent);
		     i++)
			scan->sorted[i]->opaque = true;
		return follow(scan, &s);
	}
	slot->read |= which;
	slot->written |= !which;
	slot->filled |=
		!which && node->width * node->height * node->depth == slot->end - slot->start;
	slot->has_memset |= node->kind == FOREIGN_MEMSET;
	ret = vec_push(&scan->import->typed_operands,
		       (struct typed_operand){ index, which, slot - scan->slots });
	return ret || slot->place == GMM_HOST ? ret : follow(scan, &s);
}

static int scan_node(struct pointer_scan *scan, size_t index)
{
	struct import *import = scan->import;
	const struct foreign_node *node = &import->foreign.nodes.at[index];
	int ret = 0;

	if (node->unsupported && node->kind != FOREIGN_OTHER)
		error_set("%s is %s, which cannot be restored", node_name(&import->foreign, index),
			  node->unsupported);
	else if (node->unsupported)
		error_set("%s cannot be restored", node_name(&import->foreign, index));
	error_save(&import->save_blocker, node->unsupported ? -EOPNOTSUPP : 0);
	/* It is unknown what memory such a node uses. */
	import->all_opaque |= node->kind == FOREIGN_OTHER;

	if (node->kind == FOREIGN_KERNEL)
		return scan_kernel(scan, index);
	for (size_t i = 0; i < foreign_nr_operands(node) && !ret; i++)
		ret = scan_operand(scan, index, i);
	return ret;
}

static int compare_storage(const void *slot, const void *word)
{
	const struct captured_range *s = slot;
	uint64_t addr = *(const uint64_t *)word;

	return addr < s->storage_start ? 1 : addr >= s->storage_end ? -1 : 0;
}

/* Decides whether a slot is opaque. A pointer to any part of a storage can access all of it. */
static void classify_slot(struct pointer_scan *scan, struct captured_range *slot)
{
	struct import *import = scan->import;

	slot->opaque |= import->all_opaque || import->foreign.borrowed ||
			(!slot->read && !slot->written) ||
			(scan->words.count && bsearch(slot, scan->words.at, scan->words.count,
						      sizeof(uint64_t), compare_storage));
	if (slot->start == slot->end || arena_has(import->arena, slot->start))
		return;
	if (slot->place == GMM_DEVICE)
		error_save(&import->save_blocker,
			   fail(-EXDEV, "binding \"%s\" is outside the arena; allocate it there",
				name_of_slot(scan, slot)));
	else if (slot->opaque && !import->storages)
		error_save(&import->save_blocker,
			   fail(-EXDEV,
				"binding \"%s\" is host memory and opaque, so it cannot be moved",
				name_of_slot(scan, slot)));
}

int import_scan_pointers(struct pointer_scan *scan)
{
	size_t count = scan->list->count;
	int ret;

	scan->slots = new_array(count, sizeof(*scan->slots));
	scan->sorted = new_array(count, sizeof(struct captured_range *));
	ret = scan->slots && scan->sorted ? locate_slots(scan) : no_memory();
	if (!ret && scan->opts->operators)
		ret = import_assign_operators(scan->opts->operators, &scan->import->foreign,
					      &scan->operator_of);
	for (size_t i = 0; i < scan->import->foreign.nodes.count && !ret; i++)
		ret = scan_node(scan, i);
	vec_sort(&scan->words, by_first_u64);
	for (size_t i = 0; i < count && !ret; i++)
		classify_slot(scan, &scan->slots[i]);
	return ret;
}

void import_scan_release(struct pointer_scan *scan)
{
	for (size_t i = 0; i < scan->referenced.count; i++)
		free(scan->referenced.at[i]);
	free(scan->referenced.at);
	free(scan->slots);
	free(scan->sorted);
	free(scan->words.at);
	free(scan->operator_of);
}
