// SPDX-License-Identifier: MIT
/*
 * Finds what a foreign graph points at. Any aligned word of a kernel's arguments may
 * be a pointer: that is reason to check, to copy and to refuse, but never to patch.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "graph/import/import.h"
#include "graph/import/operators.h"
#include "context/peers.h"
#include "tensor/tensor.h"

/* No memory lies outside these. */
#define LOWEST_POINTER ((uint64_t)1 << 16)
#define HIGHEST_POINTER ((uint64_t)1 << 57)

struct scanner {
	struct survey *survey;
	struct slot **sorted; /* those that are not empty, by address */
	size_t nr_sorted;
	struct span *reached;
	VEC(uint64_t) words;
	const struct gmm_operator **operator_of; /* by node, if the caller has given operators */
};

/* A pointer, and where it was found. */
struct sighting {
	uint64_t addr;
	size_t node;
	const char *part; /* of the node; NULL for its arguments */
	size_t offset;
	bool typed;
};

static void describe(const struct import *import, const struct sighting *s, const char *what)
{
	char part[48];

	snprintf(part, sizeof(part), "the argument at offset %zu", s->offset);
	error_set("%s: %s, %#" PRIx64 ", %s", node_name(&import->foreign, s->node),
		  s->part ? s->part : part, s->addr, what);
	if (!s->part)
		error_append("; if that is no pointer, name it among the ignored sites");
}

static void obstruct(struct import *import, const struct sighting *s, const char *what)
{
	if (import->obstacle.err)
		return;
	describe(import, s, what);
	error_save(&import->obstacle, -EXDEV);
}

static bool in_arena(struct survey *survey, uint64_t addr)
{
	struct import *import = survey->import;

	if (!import->arena && !import->estate)
		import->arena = arena_at(survey->gmm, addr);
	return arena_has(import->arena, addr);
}

/* An adoption may be a part of an array, so it is its whole allocation that counts. */
static int stake_allocation(struct device *device, struct storage *s, struct slot *slot)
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

static int stake(struct survey *survey, size_t index)
{
	const struct gmm_tensor *tensor = &survey->list->tensors[index];
	struct storage *s;
	uint64_t extent, start;
	int ret = tensor_extent(tensor, &extent) ?: storage_get(survey->gmm, tensor->id, &s);

	if (ret)
		return ret;
	start = (uintptr_t)s->addr + tensor->offset;
	survey->slots[index] = (struct slot){ start, start + extent, .place = s->place };
	ret = storage_check_range(s, tensor->offset, extent);
	if (!ret)
		ret = stake_allocation(survey->gmm->device, s, &survey->slots[index]);
	storage_put(s);
	return ret;
}

static int by_start(const void *a, const void *b)
{
	return compare((*(struct slot *const *)a)->start, (*(struct slot *const *)b)->start);
}

static const char *name_of_slot(const struct survey *survey, const struct slot *slot)
{
	return survey->list->names[slot - survey->slots];
}

static int stake_all(struct scanner *sc)
{
	struct survey *survey = sc->survey;

	for (size_t i = 0; i < survey->list->count; i++) {
		int ret = stake(survey, i);

		if (ret)
			return fail_in(ret, "binding \"%s\"", survey->list->names[i]);
		if (survey->slots[i].start == survey->slots[i].end)
			continue;
		sc->sorted[sc->nr_sorted++] = &survey->slots[i];
		in_arena(survey, survey->slots[i].start);
	}
	qsort(sc->sorted, sc->nr_sorted, sizeof(struct slot *), by_start);
	for (size_t i = 1; i < sc->nr_sorted; i++)
		if (sc->sorted[i]->start < sc->sorted[i - 1]->end)
			return fail(-EINVAL,
				    "bindings \"%s\" and \"%s\" overlap; give one that covers both",
				    name_of_slot(survey, sc->sorted[i - 1]),
				    name_of_slot(survey, sc->sorted[i]));
	return 0;
}

/* The index among the sorted of the first slot that ends behind @addr. */
static size_t slot_from(const struct scanner *sc, uint64_t addr)
{
	size_t low = 0, high = sc->nr_sorted;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (sc->sorted[middle]->end > addr)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

static struct slot *slot_at(const struct scanner *sc, uint64_t addr)
{
	size_t i = slot_from(sc, addr);

	return i < sc->nr_sorted && sc->sorted[i]->start <= addr ? sc->sorted[i] : NULL;
}

static int remember(struct scanner *sc, const struct reached *what)
{
	struct reached *reached = malloc(sizeof(*reached));
	int ret = reached ? vec_push(&sc->survey->reached, reached) : no_memory();

	if (ret) {
		free(reached);
		return ret;
	}
	*reached = *what;
	span_insert(&sc->reached, &reached->span);
	return 0;
}

/* Anywhere else, the end of one array cannot be told from the start of a freed one. */
static bool was_never_used(const struct gmm_arena *arena, uint64_t addr)
{
	return arena_has(arena, addr) && addr >= arena->frontier;
}

static int reach_freed(struct survey *survey, const struct sighting *s)
{
	/* A file's graphs have been judged. */
	if (!s->typed && (survey->import->estate || was_never_used(survey->import->arena, s->addr)))
		return 0;
	describe(survey->import, s, "points at memory that gmm has freed");
	return -ESTALE;
}

static int reach_storage(struct scanner *sc, const struct sighting *s, gmm_id id)
{
	struct survey *survey = sc->survey;
	struct storage *storage;
	struct reached reached = { .id = id, .node = s->node };

	if (storage_get(survey->gmm, id, &storage))
		return reach_freed(survey, s);
	reached.bytes = storage->size;
	reached.span.start = (uintptr_t)storage->addr;
	reached.span.end =
		reached.span.start + (storage->block ? storage->block->size : storage->size);
	reached.readonly = storage->adopt_flags & GMM_ADOPT_READONLY;
	storage_put(storage);
	return remember(sc, &reached);
}

/* One adopted byte is enough to hear that its allocation has gone. */
static int reach_allocation(struct scanner *sc, const struct sighting *s,
			    const struct location *location, uint64_t byte)
{
	struct survey *survey = sc->survey;
	struct import *import = survey->import;
	struct reached reached = { { location->start, location->end },
				   .bytes = 1,
				   .node = s->node };
	int ret = vec_reserve(&import->adoptions, import->adoptions.count + 1);

	/* What the graph allocates comes and goes by itself. */
	if (ret || import->foreign.allocates)
		return ret;
	ret = gmm_adopt(survey->gmm, (void *)(uintptr_t)byte, 1,
			GMM_OPTS(gmm_adopt_opts, .label = "other code's allocation"), &reached.id);
	if (ret)
		return ret == -EXDEV || ret == -EFAULT ? 0 : ret;
	import->adoptions.at[import->adoptions.count++] = reached.id;
	return remember(sc, &reached);
}

/* One mapping has many of a peer's storages, which die apart. Returns 1 if it is not in a pool. */
static int reach_peer(struct scanner *sc, const struct sighting *s, struct gmm *peer)
{
	struct location location = {};
	struct storage *storage;
	gmm_id id;
	int ret;

	if (!pool_find_owner(peer, (void *)(uintptr_t)s->addr, 1, &id))
		return 1;
	if (storage_get(peer, id, &storage))
		return reach_freed(sc->survey, s);
	location.start = (uintptr_t)storage->addr;
	location.end = location.start + storage->block->size;
	ret = storage->size ? reach_allocation(sc, s, &location, location.start) : 0;
	storage_put(storage);
	return ret;
}

static int reach_peers(struct scanner *sc, const struct sighting *s)
{
	struct gmm *peer;
	int ret = 1;

	for_each_peer(peer, sc->survey->gmm) {
		ret = reach_peer(sc, s, peer);
		if (ret <= 0)
			break;
	}
	peers_put(peer);
	return ret;
}

static int follow_outside(struct scanner *sc, const struct sighting *s, bool known)
{
	struct survey *survey = sc->survey;
	struct device *device = survey->gmm->device;
	struct location location;
	uint64_t offset;
	gmm_id id;
	int ret = device->memory->locate(device, s->addr, &location);

	if (ret)
		return ret;
	if (location.kind == MEMORY_DEVICE)
		obstruct(survey->import, s, "points outside the arena; allocate that memory there");
	else if (location.kind == MEMORY_PINNED && !s->typed)
		obstruct(survey->import, s,
			 "points at host memory, which would lie elsewhere after a load");
	else if (location.kind == MEMORY_PINNED)
		obstruct(survey->import, s, "is pinned memory that no binding covers");
	else if (s->typed)
		obstruct(survey->import, s, "is pageable memory that no binding covers");

	if (known || (location.kind == MEMORY_PAGEABLE && !s->typed))
		return 0;
	ret = reach_peers(sc, s);
	if (ret <= 0)
		return ret;
	if (location.kind == MEMORY_DEVICE)
		return reach_allocation(sc, s, &location, s->addr);
	if (gmm_lookup(survey->gmm, (void *)(uintptr_t)s->addr, &id, &offset))
		return 0;
	return reach_storage(sc, s, id);
}

/* Of a pointer that cannot be moved. */
static int follow(struct scanner *sc, const struct sighting *s)
{
	struct survey *survey = sc->survey;
	const struct slot *slot = slot_at(sc, s->addr);
	bool known = slot || span_find(sc->reached, NULL, s->addr, s->addr + 1);
	bool inside = in_arena(survey, s->addr);
	gmm_id owner;
	int ret = 0;

	/* In a file's graph, what seems to point elsewhere is left over from another process. */
	if (!inside && survey->import->estate)
		return 0;
	if (!known && pool_find_owner(survey->gmm, (void *)(uintptr_t)s->addr, 1, &owner)) {
		ret = reach_storage(sc, s, owner);
		known = true;
	}
	if (ret)
		return ret;
	if (inside)
		return slot ? 0 :
			      vec_push(&survey->import->strays, (struct stray){ s->addr, s->node });
	if (slot && slot->place == GMM_HOST && !s->typed)
		obstruct(survey->import, s,
			 "points at host memory, which would lie elsewhere after a load");
	return known && survey->import->obstacle.err ? 0 : follow_outside(sc, s, known);
}

static int scan_word(struct scanner *sc, struct sighting *s, const void *word)
{
	const struct gmm_operator *call = sc->operator_of ? sc->operator_of[s->node] : NULL;

	memcpy(&s->addr, word, sizeof(s->addr));
	if (s->addr < LOWEST_POINTER || s->addr > HIGHEST_POINTER)
		return 0;
	if (call && !s->part && !operator_reaches(sc->survey->opts->operators, call, s->addr))
		return 0;
	return vec_push(&sc->words, s->addr) ?: follow(sc, s);
}

/* In full, or as much of it as an error quotes. */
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

static int scan_kernel(struct scanner *sc, size_t index)
{
	const struct foreign *foreign = &sc->survey->import->foreign;
	const struct foreign_node *node = &foreign->nodes.at[index];
	const struct foreign_attribute *window =
		foreign_find_attribute(&node->attributes, ATTRIBUTE_WINDOW);
	const char *name = foreign->functions.at[node->function].name;
	struct sighting s = { .node = index };
	int ret = 0;

	for (; s.offset + sizeof(s.addr) <= node->args_size && !ret; s.offset += sizeof(s.addr))
		if (!is_ignored(sc->survey->opts, name, s.offset))
			ret = scan_word(sc, &s, node->args + s.offset);
	s.part = "its access policy window";
	return ret || !window ? ret : scan_word(sc, &s, window->value);
}

static int scan_operand(struct scanner *sc, size_t index, size_t which)
{
	struct survey *survey = sc->survey;
	const struct foreign_node *node = &survey->import->foreign.nodes.at[index];
	const struct foreign_operand *operand = &node->operands[which];
	const struct sighting s = { operand->captured.addr, index,
				    which ? "its source" : "its destination", .typed = true };
	uint64_t extent = foreign_extent(node, operand);
	struct slot *slot = slot_at(sc, s.addr);
	int ret;

	if (!slot || extent > slot->end - s.addr) {
		for (size_t i = slot_from(sc, s.addr);
		     i < sc->nr_sorted &&
		     (sc->sorted[i]->start <= s.addr || sc->sorted[i]->start - s.addr < extent);
		     i++)
			sc->sorted[i]->opaque = true;
		return follow(sc, &s);
	}
	slot->read |= which;
	slot->written |= !which;
	slot->filled |=
		!which && node->width * node->height * node->depth == slot->end - slot->start;
	slot->has_memset |= node->kind == FOREIGN_MEMSET;
	ret = vec_push(&survey->import->sites,
		       (struct typed_site){ index, which, slot - survey->slots });
	return ret || slot->place == GMM_HOST ? ret : follow(sc, &s);
}

static int scan_node(struct scanner *sc, size_t index)
{
	struct import *import = sc->survey->import;
	const struct foreign_node *node = &import->foreign.nodes.at[index];
	int ret = 0;

	if (node->unsupported && node->kind != FOREIGN_OTHER)
		error_set("%s is %s, which cannot be restored", node_name(&import->foreign, index),
			  node->unsupported);
	else if (node->unsupported)
		error_set("%s cannot be restored", node_name(&import->foreign, index));
	error_save(&import->obstacle, node->unsupported ? -EOPNOTSUPP : 0);
	/* Nobody knows what it uses. */
	import->all_opaque |= node->kind == FOREIGN_OTHER;

	if (node->kind == FOREIGN_KERNEL)
		return scan_kernel(sc, index);
	for (size_t i = 0; i < foreign_nr_operands(node) && !ret; i++)
		ret = scan_operand(sc, index, i);
	return ret;
}

static int by_value(const void *a, const void *b)
{
	return compare(*(const uint64_t *)a, *(const uint64_t *)b);
}

static int storage_against(const void *slot, const void *word)
{
	const struct slot *s = slot;
	uint64_t addr = *(const uint64_t *)word;

	return addr < s->storage_start ? 1 : addr >= s->storage_end ? -1 : 0;
}

/* A pointer to any part of a storage can reach all of it. */
static void judge(struct scanner *sc, struct slot *slot)
{
	struct survey *survey = sc->survey;
	struct import *import = survey->import;

	slot->opaque |=
		import->all_opaque || import->foreign.borrowed || (!slot->read && !slot->written) ||
		(sc->words.count &&
		 bsearch(slot, sc->words.at, sc->words.count, sizeof(uint64_t), storage_against));
	if (slot->start == slot->end || arena_has(import->arena, slot->start))
		return;
	if (slot->place == GMM_DEVICE)
		error_save(&import->obstacle,
			   fail(-EXDEV, "binding \"%s\" lies outside the arena; allocate it there",
				name_of_slot(survey, slot)));
	else if (slot->opaque && !import->estate)
		error_save(&import->obstacle,
			   fail(-EXDEV,
				"binding \"%s\" is host memory and opaque, so it cannot be moved",
				name_of_slot(survey, slot)));
}

int survey_make(struct survey *survey)
{
	size_t count = survey->list->count;
	struct scanner sc = { survey, new_array(count, sizeof(struct slot *)) };
	int ret;

	survey->slots = new_array(count, sizeof(*survey->slots));
	ret = survey->slots && sc.sorted ? stake_all(&sc) : no_memory();
	if (!ret && survey->opts->operators)
		ret = operators_assign(survey->opts->operators, &survey->import->foreign,
				       &sc.operator_of);
	for (size_t i = 0; i < survey->import->foreign.nodes.count && !ret; i++)
		ret = scan_node(&sc, i);
	if (sc.words.count)
		qsort(sc.words.at, sc.words.count, sizeof(uint64_t), by_value);
	for (size_t i = 0; i < count && !ret; i++)
		judge(&sc, &survey->slots[i]);
	free(sc.operator_of);
	free(sc.sorted);
	free(sc.words.at);
	return ret;
}

void survey_release(struct survey *survey)
{
	for (size_t i = 0; i < survey->reached.count; i++)
		free(survey->reached.at[i]);
	free(survey->reached.at);
	free(survey->slots);
}
