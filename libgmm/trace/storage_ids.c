// SPDX-License-Identifier: MIT
/*
 * Tells apart the storages that share an id. An id in the file is an address, which storages on one
 * device reuse.
 *
 * The rule: if an operator returns an id that is not among its inputs, a storage was created while
 * it ran. Unless that creation is already known, it is at the id's first use inside the operator.
 *
 * A node takes its id when it starts, so node ids order the starts across all threads. A node is
 * assumed to end as soon as its last descendant has. Walking the tree instead would put all the
 * work of autograd's thread after the main thread's last step.
 */
#include "core/error.h"
#include "trace/timeline.h"

/* An id in the file, on one device. */
struct file_id {
	struct tensor_use *latest, *creation;
	const struct tree_node *input_of;
	size_t storage, believed; /* indexes plus one, or 0 */
	const char *creator; /* of the next storage with this id */
	bool *id_taken; /* shared by all devices' entries for one id */
	bool own_id_taken;
};

struct id_repair {
	struct gmm_trace *trace;
	struct parsed_trace *parsed;
	storage_list *believed;
	struct tree_node *tree;
	struct file_id *file_ids, **file_id_of; /* indexed by ref */
	struct tensor_use *uses, *next;
	size_t devices[TRACE_DEVICES_MAX]; /* trace->devices index plus one, by parsed index */
};

/* A node without a parent is a root. */
static int link_parents(struct id_repair *r)
{
	struct trace_node *nodes = r->parsed->nodes.at;

	for (size_t i = 0; i < r->parsed->nodes.count; i++) {
		const struct trace_node key = { nodes[i].parent_id };
		const struct trace_node *parent =
			bsearch(&key, nodes, i, sizeof(key), by_first_u64);

		if (i && nodes[i].id == nodes[i - 1].id)
			return fail(-EBADMSG,
				    POS_FORMAT ": this node has the id of the one at " POS_FORMAT,
				    POS_ARGS(nodes[i].position), POS_ARGS(nodes[i - 1].position));
		r->tree[i] =
			(struct tree_node){ &nodes[i], parent ? &r->tree[parent - nodes] : NULL,
					    &r->tree[i], .size = 1, .ranked = 1 };
	}
	return 0;
}

static int build_tree(struct id_repair *r)
{
	const size_t count = r->parsed->nodes.count;
	size_t ranked = 0;
	int ret;

	qsort(r->parsed->nodes.at, count, sizeof(struct trace_node), by_first_u64);
	ret = link_parents(r);
	if (ret)
		return ret;
	for (struct tree_node *b = r->tree + count; b > r->tree;) {
		if (!(--b)->parent)
			continue;
		b->parent->size += b->size;
		if (b->parent->last < b->last)
			b->parent->last = b->last;
	}
	for (struct tree_node *b = r->tree; b < r->tree + count; b++) {
		b->rank = b->parent ? b->parent->rank + b->parent->ranked : ranked;
		*(b->parent ? &b->parent->ranked : &ranked) += b->size;
	}
	return 0;
}

static bool is_inside(const struct tensor_use *use, const struct tree_node *tnode)
{
	return use && use->tnode->rank - tnode->rank < tnode->size;
}

static int by_id_and_device(const void *left, const void *right)
{
	const struct tensor_ref *a = *(const struct tensor_ref *const *)left;
	const struct tensor_ref *b = *(const struct tensor_ref *const *)right;

	return a->id != b->id ? compare(a->id, b->id) : compare(a->device, b->device);
}

static int index_file_ids(struct id_repair *r)
{
	const size_t count = r->parsed->refs.count;
	const struct tensor_ref **sorted = new_array(count, sizeof(*sorted));
	struct file_id *file_id = NULL;

	if (!sorted)
		return no_memory();
	for (size_t i = 0; i < count; i++)
		sorted[i] = &r->parsed->refs.at[i];
	qsort(sorted, count, sizeof(*sorted), by_id_and_device);
	for (size_t i = 0; i < count; i++) {
		if (!i || by_id_and_device(&sorted[i - 1], &sorted[i])) {
			file_id = i ? file_id + 1 : r->file_ids;
			file_id->id_taken = i && sorted[i - 1]->id == sorted[i]->id ?
						    file_id[-1].id_taken :
						    &file_id->own_id_taken;
		}
		r->file_id_of[sorted[i] - r->parsed->refs.at] = file_id;
	}
	free(sorted);
	return 0;
}

static void add_uses(struct id_repair *r, const struct tree_node *tnode, bool output)
{
	const struct trace_node *node = tnode->node;
	const size_t first = node->refs + (output ? node->inputs : 0);
	const size_t count = output ? node->outputs : node->inputs;
	bool counts = false;

	for (size_t i = first; i < first + count; i++) {
		struct file_id *file_id = r->file_id_of[i];

		*r->next = (struct tensor_use){
			&r->parsed->refs.at[i],		  tnode,	   file_id, file_id->latest,
			.moment = r->trace->info.moments, .output = output
		};
		counts |= r->next->ref->bytes != 0;
		file_id->latest = r->next++;
	}
	r->trace->info.moments += counts;
}

static void note_creation(const struct tree_node *tnode, struct tensor_use *use)
{
	struct file_id *file_id = use->file_id;

	if (!file_id->creation || file_id->creation < tnode->start) {
		while (is_inside(use->previous, tnode))
			use = use->previous;
		file_id->creation = use;
	}
	if (is_inside(file_id->creation, tnode))
		file_id->creation->creator = tnode->node->name;
}

static void end_node(struct id_repair *r, struct tree_node *tnode)
{
	const struct trace_node *node = tnode->node;
	struct tensor_use *output = r->next;

	add_uses(r, tnode, true);
	tnode->end = r->trace->info.moments;
	if (node->kind != (r->trace->info.recorded ? NODE_ALLOC : NODE_OPERATOR))
		return;
	for (size_t i = 0; i < node->inputs; i++)
		r->file_id_of[node->refs + i]->input_of = tnode;
	for (; output < r->next; output++)
		if (output->ref->bytes && output->file_id->input_of != tnode)
			note_creation(tnode, output);
}

static void build_timeline(struct id_repair *r)
{
	r->next = r->uses;
	for (struct tree_node *b = r->tree; b < r->tree + r->parsed->nodes.count; b++) {
		b->start = r->next;
		add_uses(r, b, false);
		for (struct tree_node *done = b; done && done->last == b; done = done->parent)
			end_node(r, done);
	}
}

/* Extends the storage that *@index names to @use, or starts one there if *@index is 0. */
static int extend_storage(struct id_repair *r, storage_list *list, size_t *index,
			  const struct tensor_use *use)
{
	const struct tensor_ref *ref = use->ref;
	const struct trace_node *node = use->tnode->node;
	struct gmm_traced_storage *storage;

	if (!*index) {
		if (vec_push(list, (struct gmm_traced_storage){
					   .size = sizeof(*storage),
					   .device = r->devices[ref->device] - 1,
					   .id_in_file = ref->id,
					   .id = ref->id,
					   .first = use->moment,
					   .made_by = use->file_id->creator,
					   .first_used_by = node->name,
				   }))
			return -ENOMEM;
		*index = list->count;
	}
	storage = &list->at[*index - 1];
	storage->bytes = max_u64(storage->bytes, ref->bytes);
	if (node->kind != NODE_FREE || !storage->last_used_by) {
		if (storage->last_used_by && !strcmp(storage->last_used_by, "gmm::alloc"))
			storage->first_used_by = node->name;
		storage->last_used_by = node->name;
	}
	if (r->trace->info.recorded && node->kind != NODE_FREE)
		storage->last = r->trace->info.moments - 1;
	else
		storage->last = use->moment;
	return 0;
}

static int add_device(struct id_repair *r, uint32_t device)
{
	const struct gmm_traced_figures figures = { sizeof(figures),
						    r->parsed->devices.at[device] };

	r->devices[device] = ++r->trace->info.devices;
	return vec_push(&r->trace->devices, figures);
}

/* The first storage with an id keeps it, so a trace that needs no repair gets none. */
static int assign_id(struct id_repair *r, const struct tensor_use *first)
{
	struct file_id *file_id = first->file_id;

	if (*file_id->id_taken && r->parsed->last_id == UINT64_MAX)
		return fail(-EBADMSG, POS_FORMAT ": no id is left for a storage of this node",
			    POS_ARGS(first->tnode->node->position));
	if (*file_id->id_taken)
		r->trace->storages.at[file_id->storage - 1].id = ++r->parsed->last_id;
	*file_id->id_taken = true;
	r->trace->info.unborn += !file_id->creator;
	return 0;
}

static int count_use(struct id_repair *r, const struct tensor_use *use)
{
	struct file_id *file_id = use->file_id;
	const bool first = !file_id->storage;
	int ret = r->devices[use->ref->device] ? 0 : add_device(r, use->ref->device);

	if (!ret)
		ret = extend_storage(r, r->believed, &file_id->believed, use);
	if (!ret)
		ret = extend_storage(r, &r->trace->storages, &file_id->storage, use);
	return !ret && first ? assign_id(r, use) : ret;
}

/* A view without elements is not counted, but it gets its storage's new id. */
static int assign_storage(struct id_repair *r, struct tensor_use *use)
{
	const struct tensor_ref *ref = use->ref;
	struct trace_edit edit = { ref->byte, ref->digits };
	struct file_id *file_id = use->file_id;
	int ret;

	if (use->creator) {
		file_id->creator = use->creator;
		file_id->storage = 0;
	}
	ret = ref->bytes ? count_use(r, use) : 0;
	if (ret || !file_id->storage)
		return ret;
	use->storage = ref->bytes ? file_id->storage : 0;
	edit.id = r->trace->storages.at[file_id->storage - 1].id;
	return edit.id == ref->id ? 0 : vec_push(&r->trace->edits, edit);
}

int trace_assign_storage_ids(struct gmm_trace *trace, struct parsed_trace *parsed,
			     storage_list *believed)
{
	const size_t refs = parsed->refs.count;
	struct id_repair r = { trace, parsed, believed };
	int ret;

	if (!parsed->nodes.count)
		return 0;
	r.tree = new_array(parsed->nodes.count, sizeof(*r.tree));
	r.file_ids = new_array(refs, sizeof(*r.file_ids));
	r.file_id_of = new_array(refs, sizeof(*r.file_id_of));
	r.uses = new_array(refs, sizeof(*r.uses));
	ret = r.tree && r.file_ids && r.file_id_of && r.uses ? build_tree(&r) : no_memory();
	if (!ret)
		ret = index_file_ids(&r);
	if (!ret)
		build_timeline(&r);
	for (struct tensor_use *use = r.uses; !ret && use < r.next; use++)
		ret = assign_storage(&r, use);
	free(r.file_ids);
	free(r.file_id_of);
	if (!ret)
		ret = trace_estimate_residency(trace, r.tree, parsed->nodes.count, r.uses,
					       r.next - r.uses);
	free(r.tree);
	free(r.uses);
	return ret;
}
