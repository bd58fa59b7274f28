// SPDX-License-Identifier: MIT
/*
 * PyTorch records no frees. This estimates how long the program held each storage, from what the
 * storage is to a training step. It does not look at which ids are reused, so a trace and its fix
 * give the same result.
 */
#include "core/error.h"
#include "trace/timeline.h"

#define BACKWARD "autograd::engine::evaluate_function: "
#define FORMULA_NODES_MAX 128 /* a larger backward function is a recomputed forward, or the like */

enum phase {
	PHASE_FORWARD,
	PHASE_BACKWARD,
	PHASE_OPTIMIZER,
};

static const char *const phase_names[] = { "forward", "backward", "optimizer" };

/* What a node is inside of, itself included. */
struct scope {
	const struct branch *call; /* the outermost operator, or else the backward function */
	enum phase phase;
	bool first_step; /* the optimiser's first, in which it makes its state */
	uint64_t backward_end; /* of the pass whose first gradient this call makes, or 0 */
};

typedef VEC(uint64_t) moment_list; /* in rising order */

struct estimate {
	struct gmm_trace *trace;
	const struct branch *branches;
	struct scope *scopes; /* by branch */
	struct scope *seed; /* the last call outside a backward pass, if it may start one */
	bool *is_gradient; /* by storage */
	moment_list clears; /* where zero_grad() starts */
	moment_list step_ends;
	moment_list gradient_births;
};

/* The first moment since @branch started. @end is behind the last sight. */
static uint64_t start_of(const struct estimate *e, const struct branch *branch,
			 const struct sight *end)
{
	return branch->start < end ? branch->start->moment : e->trace->info.moments;
}

static int enter(struct estimate *e, const struct branch *branch, const struct sight *end)
{
	struct scope *scope = &e->scopes[branch - e->branches];
	const char *name = branch->node->name;

	if (branch->parent)
		*scope = e->scopes[branch->parent - e->branches];
	if (starts_with(name, BACKWARD)) {
		scope->phase = PHASE_BACKWARD;
		if (e->seed)
			e->seed->backward_end = max_u64(e->seed->backward_end, branch->end);
		/* A compiled backward is a whole graph, which frees its inputs as it goes. */
		scope->call = starts_with(name, BACKWARD "CompiledFunction") ? NULL : branch;
	} else if (starts_with(name, "Optimizer.zero_grad#")) {
		return vec_push(&e->clears, start_of(e, branch, end));
	} else if (starts_with(name, "Optimizer.step#") && scope->phase != PHASE_OPTIMIZER) {
		scope->phase = PHASE_OPTIMIZER;
		scope->first_step = !e->step_ends.count;
		return vec_push(&e->step_ends, branch->end);
	} else if (!scope->call && branch->node->kind == NODE_OPERATOR) {
		scope->call = branch;
		if (scope->phase != PHASE_BACKWARD)
			e->seed = strcmp(name, "aten::ones_like") ? NULL : scope;
	}
	return 0;
}

static bool is_optimizer_state(const struct scope *scope, const char *maker)
{
	static const char *const makers[] = { "aten::zeros_like", "aten::full_like",
					      "aten::new_zeros", "aten::clone" };

	for (size_t i = 0; i < ARRAY_SIZE(makers); i++)
		if (scope->phase == PHASE_OPTIMIZER && scope->first_step &&
		    !strcmp(maker, makers[i]))
			return true;
	return false;
}

static void begin(struct estimate *e, struct gmm_traced_storage *storage, const struct sight *first)
{
	const struct scope *scope = &e->scopes[first->branch - e->branches];
	/* torch.tensor() and from_numpy() pass what they have just made to this. */
	const bool older =
		!storage->made_by && strcmp(storage->first_used_by, "aten::lift_fresh") != 0;

	if (older)
		storage->resident_first = 0;
	else
		storage->phase = phase_names[scope->phase];
	if (older || (storage->made_by && is_optimizer_state(scope, storage->made_by)))
		storage->resident_last = e->trace->info.moments - 1;
}

/* A derivative is one C++ expression, or nearly so, and its temporaries last to the end of it. */
static bool is_in_formula(const struct branch *branch, const struct branch *call)
{
	return call->node->kind != NODE_OPERATOR && call->size <= FORMULA_NODES_MAX &&
	       branch->parent && branch->parent->parent == call &&
	       branch->parent->node->kind != NODE_OPERATOR;
}

/* The caller holds a call's inputs until it returns. Autograd also holds what it has saved. */
static void hold(struct estimate *e, struct gmm_traced_storage *storage, const struct sight *sight)
{
	const struct branch *branch = sight->branch, *call = e->scopes[branch - e->branches].call;

	/* backward() holds the loss, whose storage can be as large as before its reduction. */
	if (call && e->scopes[call - e->branches].backward_end > storage->resident_last)
		storage->resident_last = e->scopes[call - e->branches].backward_end - 1;
	if (call && (storage->first < call->start->moment || !storage->made_by))
		branch = call;
	else if (call && is_in_formula(branch, call))
		branch = branch->parent;
	storage->resident_last = max_u64(storage->resident_last, branch->end - 1);
}

/* AccumulateGrad detaches or copies its input to make a .grad, or adds it to the old one. */
static bool gives_gradient(const struct sight *sight)
{
	const struct branch *parent = sight->branch->parent;

	return sight->output && parent &&
	       !strcmp(parent->node->name, "torch::autograd::AccumulateGrad");
}

/* The first of @list that is above @moment, or @otherwise. */
static uint64_t next_after(const moment_list *list, uint64_t moment, uint64_t otherwise)
{
	size_t low = 0, high = list->count;

	while (low < high) {
		const size_t middle = low + (high - low) / 2;

		if (list->at[middle] > moment)
			high = middle;
		else
			low = middle + 1;
	}
	return low < list->count ? list->at[low] : otherwise;
}

/*
 * Module.zero_grad() leaves no node. If new gradients are made before an optimiser has cleared
 * the old ones, those are taken to go when its step ends.
 */
static void clear_gradient(struct estimate *e, struct gmm_traced_storage *storage)
{
	const uint64_t moments = e->trace->info.moments;
	uint64_t end = next_after(&e->clears, storage->last, moments);
	const uint64_t step_end = next_after(&e->step_ends, storage->last, moments);

	if (next_after(&e->gradient_births, step_end - 1, moments) < end)
		end = step_end;
	storage->resident_last = storage->made_by ? max_u64(storage->resident_last, end - 1) :
						    max_u64(storage->last, end - 1);
}

static int estimate(struct estimate *e, size_t branch_count, const struct sight *sights,
		    size_t sight_count)
{
	struct gmm_traced_storage *storages = e->trace->storages.at;
	size_t begun = 0;
	int ret = 0;

	for (size_t i = 0; i < branch_count && !ret; i++)
		ret = enter(e, &e->branches[i], sights + sight_count);
	for (const struct sight *sight = sights; sight < sights + sight_count && !ret; sight++) {
		const size_t index = sight->storage - 1;

		if (!sight->storage)
			continue;
		if (index == begun)
			begin(e, &storages[begun++], sight);
		hold(e, &storages[index], sight);
		if (!e->is_gradient[index] && gives_gradient(sight)) {
			e->is_gradient[index] = true;
			ret = vec_push(&e->gradient_births, sight->moment);
		}
	}
	for (size_t i = 0; i < e->trace->storages.count && !ret; i++)
		if (e->is_gradient[i])
			clear_gradient(e, &storages[i]);
	return ret;
}

int trace_estimate_residency(struct gmm_trace *trace, const struct branch *branches,
			     size_t branch_count, const struct sight *sights, size_t sight_count)
{
	struct estimate e = { trace, branches };
	int ret;

	for (size_t i = 0; i < trace->storages.count; i++) {
		trace->storages.at[i].resident_first = trace->storages.at[i].first;
		trace->storages.at[i].resident_last = trace->storages.at[i].last;
	}
	if (trace->info.recorded)
		return 0;
	e.scopes = new_array(branch_count, sizeof(*e.scopes));
	e.is_gradient = new_array(trace->storages.count, sizeof(*e.is_gradient));
	ret = e.scopes && e.is_gradient ? estimate(&e, branch_count, sights, sight_count) :
					  no_memory();
	free(e.scopes);
	free(e.is_gradient);
	free(e.clears.at);
	free(e.step_ends.at);
	free(e.gradient_births.at);
	return ret;
}
