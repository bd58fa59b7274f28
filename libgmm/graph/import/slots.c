// SPDX-License-Identifier: MIT
/* Gets a foreign graph at the tensors that it is bound to: in place, or through their slots. */
#include "graph/import/import.h"
#include "tensor/tensor.h"

/* A memset's elements have at most so many bytes. */
#define MEMSET_ALIGN 4

/* The driver reads a node's memory unasked, so it has to be the GPU's, or pinned as one piece. */
static bool serves_in_place(const struct binding *binding, uint64_t slot,
			    const struct resolved_operand *spot)
{
	enum memory_kind memory = storage_memory(spot->storage);

	if ((uintptr_t)spot->addr == slot || !binding->extent)
		return true;
	if (!binding->typed)
		return false;
	if (binding->has_memset)
		return memory == MEMORY_DEVICE && !(((uintptr_t)spot->addr - slot) % MEMSET_ALIGN);
	return memory != MEMORY_PAGEABLE;
}

int import_hold_slots(struct proposal *p)
{
	const struct gmm_graph *graph = p->graph;

	for (size_t i = 0; i < graph->nr_visible; i++) {
		struct target *named = &p->targets[i], *slot = &p->targets[slot_index(graph, i)];
		int ret;

		slot->dormant =
			!named->spot.storage ||
			serves_in_place(named->binding, slot_address(graph, i), &named->spot);
		if (slot->dormant)
			continue;
		if (has_gaps(graph, i))
			return fail(-EOPNOTSUPP,
				    "binding \"%s\" has gaps, which a copy into its slot would "
				    "overwrite; bind the slot, and copy the elements yourself",
				    named->binding->name);
		ret = proposal_hold(p, slot_index(graph, i));
		if (ret == -ESTALE && !named->changed)
			p->complete = false;
		else if (ret)
			return fail_in(
				ret,
				"binding \"%s\" has to be copied into the memory that it was "
				"captured with",
				named->binding->name);
	}
	return 0;
}

static bool is_copied(const struct proposal *p, size_t named)
{
	return !p->targets[slot_index(p->graph, named)].dormant;
}

/*
 * A driver may remember what was mapped or registered at an address when a node was set.
 * This changes whenever that may have, and is 0 for a slot that is as it was captured.
 */
static uint64_t tenant_of(const struct storage *s, gmm_id slot)
{
	uint64_t registration = s->region && s->place == GMM_HOST ? load_acquire(&s->handle) : 0;

	return s->id == slot && !registration ? 0 : hash_u64(s->id) ^ registration;
}

static void aim(const struct proposal *p, const struct typed_site *site)
{
	struct foreign *foreign = &p->graph->import->foreign;
	struct foreign_operand *operand = &foreign->nodes.at[site->node].operands[site->operand];
	size_t slot = slot_index(p->graph, site->binding);
	const struct resolved_operand *spot =
		&p->targets[is_copied(p, site->binding) ? slot : site->binding].spot;

	if (foreign->borrowed)
		return;
	operand->wanted = (struct foreign_pointer){
		operand->captured.addr + (uintptr_t)spot->addr -
			slot_address(p->graph, site->binding),
		storage_memory(spot->storage) != MEMORY_DEVICE,
		tenant_of(spot->storage, p->tensors[slot].id),
	};
}

static int add_copy(struct proposal *p, size_t to, size_t from)
{
	struct op *op = op_alloc(OP_COPY, 2, 0);
	int ret;

	if (!op)
		return no_memory();
	op->count = p->graph->bindings[to].extent;
	op->operands[0] = (struct operand){ .binding = to, .extent = op->count, .write = true };
	op->operands[1] = (struct operand){ .binding = from, .extent = op->count };
	ret = job_add(p->job, op, p->tensors);
	op_free(op);
	return ret;
}

int import_add_commands(struct proposal *p)
{
	const struct gmm_graph *graph = p->graph;
	int ret = 0;

	if (!p->complete)
		return 0;
	for (size_t i = 0; i < graph->import->sites.count; i++)
		aim(p, &graph->import->sites.at[i]);

	for (size_t i = 0; i < graph->nr_visible && !ret; i++)
		if (is_copied(p, i) && graph->bindings[i].role != GMM_ROLE_OUTPUT)
			ret = add_copy(p, slot_index(graph, i), i);
	if (!ret)
		ret = vec_push(&p->job->commands, (struct command){ COMMAND_FOREIGN, 1 });
	for (size_t i = 0; i < graph->nr_visible && !ret; i++)
		if (is_copied(p, i) && graph->bindings[i].written)
			ret = add_copy(p, i, slot_index(graph, i));
	return ret;
}
