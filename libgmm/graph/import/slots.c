// SPDX-License-Identifier: MIT
/* Connects a foreign graph to its bound tensors: in place, or by copies through their slots. */
#include "graph/import/import.h"

/* The largest element of a memset, in bytes. */
#define MEMSET_ALIGN 4

/* The driver accesses a node's memory directly, so it must be the GPU's or pinned in one piece. */
static bool usable_in_place(const struct binding *binding, uint64_t slot,
			    const struct resolved_operand *held)
{
	enum memory_kind memory = storage_memory(held->storage);

	if ((uintptr_t)held->addr == slot || !binding->extent)
		return true;
	if (!binding->typed)
		return false;
	if (binding->has_memset)
		return memory == MEMORY_DEVICE && !(((uintptr_t)held->addr - slot) % MEMSET_ALIGN);
	return memory != MEMORY_PAGEABLE;
}

int import_hold_slots(struct bind_txn *txn)
{
	const struct gmm_graph *graph = txn->graph;

	for (size_t i = 0; i < graph->nr_named; i++) {
		struct pending_binding *named = &txn->pending[i],
				       *slot = &txn->pending[slot_index(graph, i)];
		int ret;

		slot->dormant =
			!named->held.storage ||
			usable_in_place(named->binding, slot_address(graph, i), &named->held);
		if (slot->dormant)
			continue;
		if (slot_has_gaps(graph, i))
			return fail(-EOPNOTSUPP,
				    "binding \"%s\" has gaps, which a copy into its slot would "
				    "overwrite; bind the slot, and copy the elements yourself",
				    named->binding->name);
		ret = graph_txn_hold(txn, slot_index(graph, i));
		if (ret == -ESTALE && !named->changed)
			txn->complete = false;
		else if (ret)
			return fail_in(
				ret,
				"binding \"%s\" has to be copied into the memory that it was "
				"captured with",
				named->binding->name);
	}
	return 0;
}

static bool is_copied(const struct bind_txn *txn, size_t named)
{
	return !txn->pending[slot_index(txn->graph, named)].dormant;
}

/*
 * A driver may remember what was mapped or registered at an address when a node was set. Returns a
 * value that changes whenever that may have, and is 0 for a slot that is as it was captured.
 */
static uint64_t mapping_tag(const struct storage *s, gmm_id slot)
{
	uint64_t registration = s->region && s->place == GMM_HOST ? load_acquire(&s->handle) : 0;

	return s->id == slot && !registration ? 0 : hash_u64(s->id) ^ registration;
}

/* The same holds for an arena that has woken, for any of its nodes. Returns 0 if none ever has. */
static uint64_t arenas_tag(const struct bind_txn *txn)
{
	uint64_t tag = 0;

	for (size_t i = 0; i < txn->job->held.count; i++) {
		const struct gmm_arena *arena = unwritten_arena_of(txn->job->held.at[i]);

		if (arena && arena->generation)
			tag += hash_u64((uintptr_t)arena + arena->generation);
	}
	return tag;
}

static void tag_operands(struct foreign *foreign, uint64_t tag)
{
	for (size_t i = 0; i < foreign->nodes.count && !foreign->borrowed; i++)
		for (size_t k = 0; k < foreign_nr_operands(&foreign->nodes.at[i]); k++)
			foreign->nodes.at[i].operands[k].wanted.generation = tag;
}

/* A node may read whatever it points at, and on to the end of that tensor. */
static int add_pointer_reads(struct bind_txn *txn, struct storage *held)
{
	const struct import *import = txn->graph->import;
	const struct gmm_arena *arena = unwritten_arena_of(held);
	const struct storage *owner = storage_owner(held);
	int ret = 0;

	for (size_t i = 0; arena && arena->has_unwritten && i < import->pointers.count && !ret;
	     i++) {
		const uint64_t addr = import->pointers.at[i];

		if (addr - (uintptr_t)owner->addr < owner->size &&
		    (!i || addr != import->pointers.at[i - 1]))
			ret = job_add_read(txn->job, held, addr, 1, true);
	}
	return ret;
}

static void redirect(const struct bind_txn *txn, const struct typed_operand *typed)
{
	struct foreign *foreign = &txn->graph->import->foreign;
	struct foreign_operand *operand = &foreign->nodes.at[typed->node].operands[typed->operand];
	size_t slot = slot_index(txn->graph, typed->binding);
	const struct resolved_operand *held =
		&txn->pending[is_copied(txn, typed->binding) ? slot : typed->binding].held;

	if (foreign->borrowed)
		return;
	operand->wanted = (struct foreign_pointer){
		operand->captured.addr + (uintptr_t)held->addr -
			slot_address(txn->graph, typed->binding),
		storage_memory(held->storage) != MEMORY_DEVICE,
		operand->wanted.generation ^ mapping_tag(held->storage, txn->tensors[slot].id),
	};
}

static int add_copy(struct bind_txn *txn, size_t to, size_t from)
{
	struct op *op = op_alloc(OP_COPY, 2, 0);
	int ret;

	if (!op)
		return no_memory();
	op->count = txn->graph->bindings[to].extent;
	op->operands[0] = (struct operand){ .binding = to, .extent = op->count, .write = true };
	op->operands[1] = (struct operand){ .binding = from, .extent = op->count };
	ret = job_add(txn->job, op, txn->tensors);
	op_free(op);
	return ret;
}

int import_add_commands(struct bind_txn *txn)
{
	const struct gmm_graph *graph = txn->graph;
	int ret = 0;

	if (!txn->complete)
		return 0;
	for (size_t i = graph->nr_named; i < graph->count && !ret; i++)
		if (graph->bindings[i].kind == BINDING_REFERENCED)
			ret = add_pointer_reads(txn, txn->pending[i].held.storage);
	tag_operands(&graph->import->foreign, arenas_tag(txn));
	for (size_t i = 0; i < graph->import->typed_operands.count; i++)
		redirect(txn, &graph->import->typed_operands.at[i]);

	for (size_t i = 0; i < graph->nr_named && !ret; i++)
		if (is_copied(txn, i) && graph->bindings[i].role != GMM_ROLE_OUTPUT)
			ret = add_copy(txn, slot_index(graph, i), i);
	if (!ret)
		ret = vec_push(&txn->job->commands, (struct command){ COMMAND_FOREIGN, 1 });
	for (size_t i = 0; i < graph->nr_named && !ret; i++)
		if (is_copied(txn, i) && graph->bindings[i].written)
			ret = add_copy(txn, i, slot_index(graph, i));
	return ret;
}
