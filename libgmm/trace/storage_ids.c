// SPDX-License-Identifier: MIT
/*
 * A *slot* is an id of the file on one device: an address, which storages take in turn.
 *
 * The rule: if an operator returns a slot that it was not given, a storage was born while it ran.
 * Unless that birth is known already, it lies at the slot's first mention inside the operator.
 *
 * A node takes its id when it starts, so ids order the starts of all threads' nodes. It is taken
 * to end as soon as its last descendant has. Walking the tree instead would put all that
 * autograd's thread does behind the last step of the main one.
 */
#include <string.h>

#include "core/error.h"
#include "trace/timeline.h"

struct slot {
	struct sight *latest, *birth;
	const struct branch *given_to;
	size_t storage, believed; /* indexes plus one, or 0 */
	const char *maker; /* of the storage to come */
	bool *id_taken; /* shared by the slots with one id */
	bool own_id_taken;
};

struct repair {
	struct gmm_trace *trace;
	struct outline *outline;
	storage_list *believed;
	struct branch *branches;
	struct slot *slots, **slot_of; /* by mention */
	struct sight *sights, *next;
	size_t devices[TRACE_DEVICES_MAX]; /* the trace's index plus one, by the outline's */
};

/* A node without a parent is a root. */
static int link_branches(struct repair *r)
{
	struct trace_node *nodes = r->outline->nodes.at;

	for (size_t i = 0; i < r->outline->nodes.count; i++) {
		const struct trace_node key = { nodes[i].parent_id };
		const struct trace_node *parent =
			bsearch(&key, nodes, i, sizeof(key), trace_node_by_id);

		if (i && nodes[i].id == nodes[i - 1].id)
			return fail(
				-EBADMSG, POSITION ": this node has the id of the one at " POSITION,
				POSITION_OF(nodes[i].position), POSITION_OF(nodes[i - 1].position));
		r->branches[i] =
			(struct branch){ &nodes[i], parent ? &r->branches[parent - nodes] : NULL,
					 &r->branches[i], .size = 1, .ranked = 1 };
	}
	return 0;
}

static int build_tree(struct repair *r)
{
	const size_t count = r->outline->nodes.count;
	size_t ranked = 0;
	int ret;

	qsort(r->outline->nodes.at, count, sizeof(struct trace_node), trace_node_by_id);
	ret = link_branches(r);
	if (ret)
		return ret;
	for (struct branch *b = r->branches + count; b > r->branches;) {
		if (!(--b)->parent)
			continue;
		b->parent->size += b->size;
		if (b->parent->last < b->last)
			b->parent->last = b->last;
	}
	for (struct branch *b = r->branches; b < r->branches + count; b++) {
		b->rank = b->parent ? b->parent->rank + b->parent->ranked : ranked;
		*(b->parent ? &b->parent->ranked : &ranked) += b->size;
	}
	return 0;
}

static bool is_inside(const struct sight *sight, const struct branch *branch)
{
	return sight && sight->branch->rank - branch->rank < branch->size;
}

static int by_slot(const void *left, const void *right)
{
	const struct mention *a = *(const struct mention *const *)left;
	const struct mention *b = *(const struct mention *const *)right;

	return a->id != b->id ? compare(a->id, b->id) : compare(a->device, b->device);
}

static int find_slots(struct repair *r)
{
	const size_t count = r->outline->mentions.count;
	const struct mention **sorted = new_array(count, sizeof(*sorted));
	struct slot *slot = NULL;

	if (!sorted)
		return no_memory();
	for (size_t i = 0; i < count; i++)
		sorted[i] = &r->outline->mentions.at[i];
	qsort(sorted, count, sizeof(*sorted), by_slot);
	for (size_t i = 0; i < count; i++) {
		if (!i || by_slot(&sorted[i - 1], &sorted[i])) {
			slot = i ? slot + 1 : r->slots;
			slot->id_taken = i && sorted[i - 1]->id == sorted[i]->id ?
						 slot[-1].id_taken :
						 &slot->own_id_taken;
		}
		r->slot_of[sorted[i] - r->outline->mentions.at] = slot;
	}
	free(sorted);
	return 0;
}

static void see(struct repair *r, const struct branch *branch, bool output)
{
	const struct trace_node *node = branch->node;
	const size_t first = node->mentions + (output ? node->inputs : 0);
	const size_t count = output ? node->outputs : node->inputs;
	bool counts = false;

	for (size_t i = first; i < first + count; i++) {
		struct slot *slot = r->slot_of[i];

		*r->next = (struct sight){
			&r->outline->mentions.at[i],	  branch,	   slot, slot->latest,
			.moment = r->trace->info.moments, .output = output
		};
		counts |= r->next->mention->bytes != 0;
		slot->latest = r->next++;
	}
	r->trace->info.moments += counts;
}

static void note_birth(const struct branch *branch, struct sight *sight)
{
	struct slot *slot = sight->slot;

	if (!slot->birth || slot->birth < branch->start) {
		while (is_inside(sight->previous, branch))
			sight = sight->previous;
		slot->birth = sight;
	}
	if (is_inside(slot->birth, branch))
		slot->birth->maker = branch->node->name;
}

static void leave(struct repair *r, struct branch *branch)
{
	const struct trace_node *node = branch->node;
	struct sight *output = r->next;

	see(r, branch, true);
	branch->end = r->trace->info.moments;
	if (node->kind != (r->trace->info.recorded ? NODE_ALLOC : NODE_OPERATOR))
		return;
	for (size_t i = 0; i < node->inputs; i++)
		r->slot_of[node->mentions + i]->given_to = branch;
	for (; output < r->next; output++)
		if (output->mention->bytes && output->slot->given_to != branch)
			note_birth(branch, output);
}

static void walk(struct repair *r)
{
	r->next = r->sights;
	for (struct branch *b = r->branches; b < r->branches + r->outline->nodes.count; b++) {
		b->start = r->next;
		see(r, b, false);
		for (struct branch *done = b; done && done->last == b; done = done->parent)
			leave(r, done);
	}
}

/* Makes the storage that *@index names reach to @sight, or starts one there. */
static int extend(struct repair *r, storage_list *list, size_t *index, const struct sight *sight)
{
	const struct mention *mention = sight->mention;
	const struct trace_node *node = sight->branch->node;
	struct gmm_traced_storage *storage;

	if (!*index) {
		if (vec_push(list, (struct gmm_traced_storage){
					   .size = sizeof(*storage),
					   .device = r->devices[mention->device] - 1,
					   .id_in_file = mention->id,
					   .id = mention->id,
					   .first = sight->moment,
					   .made_by = sight->slot->maker,
					   .first_used_by = node->name,
				   }))
			return -ENOMEM;
		*index = list->count;
	}
	storage = &list->at[*index - 1];
	storage->bytes = max_u64(storage->bytes, mention->bytes);
	if (node->kind != NODE_FREE || !storage->last_used_by) {
		if (storage->last_used_by && !strcmp(storage->last_used_by, "gmm::alloc"))
			storage->first_used_by = node->name;
		storage->last_used_by = node->name;
	}
	if (r->trace->info.recorded && node->kind != NODE_FREE)
		storage->last = r->trace->info.moments - 1;
	else
		storage->last = sight->moment;
	return 0;
}

static int add_device(struct repair *r, uint32_t device)
{
	const struct gmm_traced_figures figures = { sizeof(figures),
						    r->outline->devices.at[device] };

	r->devices[device] = ++r->trace->info.devices;
	return vec_push(&r->trace->devices, figures);
}

/* The first storage with an id keeps it, so a trace that needs no repair gets none. */
static int name_storage(struct repair *r, const struct sight *first)
{
	struct slot *slot = first->slot;

	if (*slot->id_taken && r->outline->last_id == UINT64_MAX)
		return fail(-EBADMSG, POSITION ": no id is left for a storage of this node",
			    POSITION_OF(first->branch->node->position));
	if (*slot->id_taken)
		r->trace->storages.at[slot->storage - 1].id = ++r->outline->last_id;
	*slot->id_taken = true;
	r->trace->info.unborn += !slot->maker;
	return 0;
}

static int count_in(struct repair *r, const struct sight *sight)
{
	struct slot *slot = sight->slot;
	const bool first = !slot->storage;
	int ret = r->devices[sight->mention->device] ? 0 : add_device(r, sight->mention->device);

	if (!ret)
		ret = extend(r, r->believed, &slot->believed, sight);
	if (!ret)
		ret = extend(r, &r->trace->storages, &slot->storage, sight);
	return !ret && first ? name_storage(r, sight) : ret;
}

/* A view without elements is not counted, but it follows its storage to the new id. */
static int assign(struct repair *r, struct sight *sight)
{
	const struct mention *mention = sight->mention;
	struct edit edit = { mention->byte, mention->digits };
	struct slot *slot = sight->slot;
	int ret;

	if (sight->maker) {
		slot->maker = sight->maker;
		slot->storage = 0;
	}
	ret = mention->bytes ? count_in(r, sight) : 0;
	if (ret || !slot->storage)
		return ret;
	sight->storage = mention->bytes ? slot->storage : 0;
	edit.id = r->trace->storages.at[slot->storage - 1].id;
	return edit.id == mention->id ? 0 : vec_push(&r->trace->edits, edit);
}

int trace_repair(struct gmm_trace *trace, struct outline *outline, storage_list *believed)
{
	const size_t mentions = outline->mentions.count;
	struct repair r = { trace, outline, believed };
	int ret;

	if (!outline->nodes.count)
		return 0;
	r.branches = new_array(outline->nodes.count, sizeof(*r.branches));
	r.slots = new_array(mentions, sizeof(*r.slots));
	r.slot_of = new_array(mentions, sizeof(*r.slot_of));
	r.sights = new_array(mentions, sizeof(*r.sights));
	ret = r.branches && r.slots && r.slot_of && r.sights ? build_tree(&r) : no_memory();
	if (!ret)
		ret = find_slots(&r);
	if (!ret)
		walk(&r);
	for (struct sight *sight = r.sights; !ret && sight < r.next; sight++)
		ret = assign(&r, sight);
	free(r.slots);
	free(r.slot_of);
	if (!ret)
		ret = trace_estimate_residency(trace, r.branches, outline->nodes.count, r.sights,
					       r.next - r.sights);
	free(r.branches);
	free(r.sights);
	return ret;
}
