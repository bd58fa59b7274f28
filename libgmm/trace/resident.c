// SPDX-License-Identifier: MIT
/*
 * PyTorch records no frees. This estimates how long the program held each storage, from the
 * storage's role in a training step. It ignores which ids are reused, so a trace and its fixed copy
 * have the same result.
 */
#include "core/error.h"
#include "trace/timeline.h"

#define BACKWARD "autograd::engine::evaluate_function: "
#define FORMULA_NODES_MAX 128 /* a larger backward function is probably a recomputed forward */

enum step_phase {
	PHASE_FORWARD,
	PHASE_BACKWARD,
	PHASE_OPTIMIZER,
};

static const char *const phase_names[] = { "forward", "backward", "optimizer" };

/* What encloses a node, the node itself included. */
struct node_scope {
	const struct tree_node *call; /* the outermost operator, or else the backward function */
	enum step_phase phase;
	bool first_step; /* the optimiser's first step, which creates its state */
	uint64_t backward_end; /* of the pass whose first gradient this call makes, or 0 */
};

typedef VEC(uint64_t) moment_list; /* in increasing order */

struct resident_estimate {
	struct gmm_trace *trace;
	const struct tree_node *tree;
	struct node_scope *scopes; /* indexed like @tree */
	struct node_scope
		*backward_seed; /* the last call outside a backward pass, if it may start one */
	bool *is_gradient; /* indexed by storage */
	moment_list clears; /* where zero_grad() starts */
	moment_list step_ends;
	moment_list gradient_starts;
};

/* Returns the first moment since @tnode started. @end is the end of the array of uses. */
static uint64_t start_of(const struct resident_estimate *e, const struct tree_node *tnode,
			 const struct tensor_use *end)
{
	return tnode->start < end ? tnode->start->moment : e->trace->info.moments;
}

static int enter_node(struct resident_estimate *e, const struct tree_node *tnode,
		      const struct tensor_use *end)
{
	struct node_scope *scope = &e->scopes[tnode - e->tree];
	const char *name = tnode->node->name;

	if (tnode->parent)
		*scope = e->scopes[tnode->parent - e->tree];
	if (starts_with(name, BACKWARD)) {
		scope->phase = PHASE_BACKWARD;
		if (e->backward_seed)
			e->backward_seed->backward_end =
				max_u64(e->backward_seed->backward_end, tnode->end);
		/* A compiled backward is a whole graph, which frees its inputs as it goes. */
		scope->call = starts_with(name, BACKWARD "CompiledFunction") ? NULL : tnode;
	} else if (starts_with(name, "Optimizer.zero_grad#")) {
		return vec_push(&e->clears, start_of(e, tnode, end));
	} else if (starts_with(name, "Optimizer.step#") && scope->phase != PHASE_OPTIMIZER) {
		scope->phase = PHASE_OPTIMIZER;
		scope->first_step = !e->step_ends.count;
		return vec_push(&e->step_ends, tnode->end);
	} else if (!scope->call && tnode->node->kind == NODE_OPERATOR) {
		scope->call = tnode;
		if (scope->phase != PHASE_BACKWARD)
			e->backward_seed = strcmp(name, "aten::ones_like") ? NULL : scope;
	}
	return 0;
}

static bool is_optimizer_state(const struct node_scope *scope, const char *creator)
{
	static const char *const creators[] = { "aten::zeros_like", "aten::full_like",
						"aten::new_zeros", "aten::clone" };

	for (size_t i = 0; i < ARRAY_SIZE(creators); i++)
		if (scope->phase == PHASE_OPTIMIZER && scope->first_step &&
		    !strcmp(creator, creators[i]))
			return true;
	return false;
}

static void start_storage(struct resident_estimate *e, struct gmm_traced_storage *storage,
			  const struct tensor_use *first)
{
	const struct node_scope *scope = &e->scopes[first->tnode - e->tree];
	/* torch.tensor() and from_numpy() pass their new tensor to this operator. */
	const bool older =
		!storage->made_by && strcmp(storage->first_used_by, "aten::lift_fresh") != 0;

	if (older)
		storage->resident_first = 0;
	else
		storage->phase = phase_names[scope->phase];
	if (older || (storage->made_by && is_optimizer_state(scope, storage->made_by)))
		storage->resident_last = e->trace->info.moments - 1;
}

/* A derivative is roughly one C++ expression, whose temporaries live to its end. */
static bool is_in_formula(const struct tree_node *tnode, const struct tree_node *call)
{
	return call->node->kind != NODE_OPERATOR && call->size <= FORMULA_NODES_MAX &&
	       tnode->parent && tnode->parent->parent == call &&
	       tnode->parent->node->kind != NODE_OPERATOR;
}

/* The caller holds a call's inputs until it returns. Autograd also holds what it has saved. */
static void extend_residency(struct resident_estimate *e, struct gmm_traced_storage *storage,
			     const struct tensor_use *use)
{
	const struct tree_node *tnode = use->tnode, *call = e->scopes[tnode - e->tree].call;

	/* backward() holds the loss, whose storage can be as large as before its reduction. */
	if (call && e->scopes[call - e->tree].backward_end > storage->resident_last)
		storage->resident_last = e->scopes[call - e->tree].backward_end - 1;
	if (call && (storage->first < call->start->moment || !storage->made_by))
		tnode = call;
	else if (call && is_in_formula(tnode, call))
		tnode = tnode->parent;
	storage->resident_last = max_u64(storage->resident_last, tnode->end - 1);
}

/* AccumulateGrad detaches or copies its input to make a .grad, or adds it to the old one. */
static bool is_new_gradient(const struct tensor_use *use)
{
	const struct tree_node *parent = use->tnode->parent;

	return use->output && parent &&
	       !strcmp(parent->node->name, "torch::autograd::AccumulateGrad");
}

/* Returns the first entry of @list that is above @moment, or @otherwise. */
static uint64_t next_after(const moment_list *list, uint64_t moment, uint64_t otherwise)
{
	const size_t next = first_index(i, list->count, list->at[i] > moment);

	return next < list->count ? list->at[next] : otherwise;
}

/*
 * Module.zero_grad() leaves no node. If new gradients are created before an optimiser has cleared
 * the old ones, the old ones are assumed to be freed when its step ends.
 */
static void clear_gradient(struct resident_estimate *e, struct gmm_traced_storage *storage)
{
	const uint64_t moments = e->trace->info.moments;
	uint64_t end = next_after(&e->clears, storage->last, moments);
	const uint64_t step_end = next_after(&e->step_ends, storage->last, moments);

	if (next_after(&e->gradient_starts, step_end - 1, moments) < end)
		end = step_end;
	storage->resident_last = storage->made_by ? max_u64(storage->resident_last, end - 1) :
						    max_u64(storage->last, end - 1);
}

static int estimate(struct resident_estimate *e, size_t nr_nodes, const struct tensor_use *uses,
		    size_t nr_uses)
{
	struct gmm_traced_storage *storages = e->trace->storages.at;
	size_t begun = 0;
	int ret = 0;

	for (size_t i = 0; i < nr_nodes && !ret; i++)
		ret = enter_node(e, &e->tree[i], uses + nr_uses);
	for (const struct tensor_use *use = uses; use < uses + nr_uses && !ret; use++) {
		const size_t index = use->storage - 1;

		if (!use->storage)
			continue;
		if (index == begun)
			start_storage(e, &storages[begun++], use);
		extend_residency(e, &storages[index], use);
		if (!e->is_gradient[index] && is_new_gradient(use)) {
			e->is_gradient[index] = true;
			ret = vec_push(&e->gradient_starts, use->moment);
		}
	}
	for (size_t i = 0; i < e->trace->storages.count && !ret; i++)
		if (e->is_gradient[i])
			clear_gradient(e, &storages[i]);
	return ret;
}

int trace_estimate_residency(struct gmm_trace *trace, const struct tree_node *tree, size_t nr_nodes,
			     const struct tensor_use *uses, size_t nr_uses)
{
	struct resident_estimate e = { trace, tree };
	int ret;

	for (size_t i = 0; i < trace->storages.count; i++) {
		trace->storages.at[i].resident_first = trace->storages.at[i].first;
		trace->storages.at[i].resident_last = trace->storages.at[i].last;
	}
	if (trace->info.recorded)
		return 0;
	e.scopes = new_array(nr_nodes, sizeof(*e.scopes));
	e.is_gradient = new_array(trace->storages.count, sizeof(*e.is_gradient));
	ret = e.scopes && e.is_gradient ? estimate(&e, nr_nodes, uses, nr_uses) : no_memory();
	free(e.scopes);
	free(e.is_gradient);
	free(e.clears.at);
	free(e.step_ends.at);
	free(e.gradient_starts.at);
	return ret;
}
