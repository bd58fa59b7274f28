// SPDX-License-Identifier: MIT
/*
 * A process that is forked while PyTorch's observer runs, such as a DataLoader's worker, inherits
 * the observer, its counters and its unwritten buffer, and goes on writing to the same file. No
 * node names its process, and the ids of different processes collide.
 *
 * In one process rf_id counts the nodes as they start, and a node's id is the next after all that
 * nodes, tensors and storages have taken so far. So the recording process is one path through the
 * nodes, by rising rf_id, and the Viterbi algorithm finds the path that fits those rules best.
 *
 * Those counters can agree in two processes. But each writes a buffer at a time, so the file is
 * made of *runs* of nodes that ended one after the other, and a path should take a run whole.
 */
#include "core/error.h"
#include "trace/trace.h"

#define BEAM 8 /* paths kept for each node */
#define PREDECESSORS_MAX 128 /* tried for each node */
#define DEPTH_MAX 64 /* of ancestors followed */
#define DESCENT_MAX 8 /* nodes that start between the ends of two in a run */
#define LOST_MAX 4 /* nodes in a row that were still running when the observer stopped */

/*
 * libstdc++ writes its buffer out with a string of 1 KiB or more, which has a node and the indent
 * before it. So the file seldom changes writers behind a shorter node.
 */
#define UNBUFFERED_LENGTH 1016
#define BUFFERED_SPLIT_COST 16

/* A path's merits, the weightiest first. Faults count down. */
enum merit {
	ANCHORS, /* nodes that only the recording process writes */
	BREAKS, /* steps that no running observer can make */
	LAST_NODE, /* it has the last node to start, of the tree that was written last */
	MISFITS, /* steps that only a lost node or a race between threads explains */
	SPLITS, /* places where it enters or leaves a run in the middle */
	NODES,
	CLOSENESS, /* in the file, of nodes to their parents */
	LATENESS, /* in the file: a child's writes mostly precede its parent's since the fork */
	MERITS,
};

/* A path that ends in @node. */
struct path {
	struct trace_node *node;
	const struct path *previous;
	const struct path *parent; /* that of the node's parent, if it is known */
	const struct trace_node *written; /* the last in the file of those known to have ended */
	const struct trace_node *ended; /* the one that is taken to have ended last */
	int64_t merits[MERITS];
};

/* A node's place in its run. Threads and the root, which have no rf_id, are in none. */
struct place {
	const struct trace_node *before; /* NULL if it begins the run */
	const struct trace_node *before_subtree; /* the last before it that is no descendant */
	uint64_t last_rf_id, last_id; /* of it and its descendants in the run */
	bool followed;
};

struct search {
	const struct trace_node *nodes;
	struct place *places; /* by node */
	const struct trace_node
		*last; /* in the file, of those with an rf_id; then its last descendant */
	bool has_loader;
};

static bool is_loader(const struct trace_node *node)
{
	return starts_with(node->name, "enumerate(DataLoader)#_MultiProcessingDataLoaderIter");
}

static bool is_next_id(const struct trace_node *node, uint64_t taken, bool same_thread)
{
	/* A new thread's own node takes an id first. */
	return node->id == taken + 1 ||
	       (!same_thread && node->id == taken + 2 && node->parent_id == taken + 1);
}

/* Whether the leaf @node can be the first to end after @before, which has the place @prior. */
static bool follows(const struct trace_node *node, const struct trace_node *before,
		    const struct place *prior)
{
	const uint64_t depth = node->rf_id - prior->last_rf_id, next_id = prior->last_id + 1;

	if (node->rf_id <= prior->last_rf_id || depth > DESCENT_MAX ||
	    node->id < next_id + depth - 1)
		return false;
	if (depth == 1)
		return is_next_id(node, prior->last_id, node->thread == before->thread) &&
		       (node->thread != before->thread || node->parent_id == before->parent_id);
	if (node->thread != before->thread)
		return node->parent_id >= next_id;
	return depth == 2 ? node->parent_id == next_id : node->parent_id >= next_id + depth - 2;
}

/* Adds @node to the run that ends in @s->last, if it looks like the next to end. */
static void place_node(struct search *s, const struct trace_node *node)
{
	const struct trace_node *before = s->last, *outside = before;
	struct place *place = &s->places[node - s->nodes], *prior;

	s->last = node;
	place->last_rf_id = node->rf_id;
	place->last_id = max_u64(node->id, max_u64(node->last_input_id, node->last_output_id));
	if (!before)
		return;
	prior = &s->places[before - s->nodes];
	if (before->parent_id == node->id && before->rf_id > node->rf_id) {
		place->last_rf_id = prior->last_rf_id;
		place->last_id = max_u64(place->last_id, prior->last_id);
		while (outside && outside->rf_id > node->rf_id)
			outside = s->places[outside - s->nodes].before_subtree;
	} else if (!follows(node, before, prior)) {
		return;
	}
	place->before = before;
	place->before_subtree = outside;
	prior->followed = true;
}

static int by_rf_id(const void *left, const void *right)
{
	const struct trace_node *a = *(const struct trace_node *const *)left;
	const struct trace_node *b = *(const struct trace_node *const *)right;

	return compare(a->rf_id, b->rf_id) ?: compare(a->id, b->id) ?: compare(a, b);
}

static bool is_better(const struct path *a, const struct path *b)
{
	for (int i = 0; i < MERITS; i++)
		if (a->merits[i] != b->merits[i])
			return a->merits[i] > b->merits[i];
	return false;
}

/* What it costs to end a run behind @node, which may be NULL. */
static int split_cost(const struct search *s, const struct trace_node *node)
{
	if (!node || !s->places[node - s->nodes].followed)
		return 0;
	return node->length >= UNBUFFERED_LENGTH ? 1 : BUFFERED_SPLIT_COST;
}

static void note_end(const struct search *s, struct path *path, const struct trace_node *node)
{
	const struct place *place = &s->places[node - s->nodes];

	if (place->before != path->ended) {
		path->merits[SPLITS] -= split_cost(s, path->ended);
		if (place->before != place->before_subtree)
			path->merits[SPLITS] -= split_cost(s, place->before);
	}
	path->ended = node;
}

/* Extends @from by @node, whose rf_id and id are both higher. */
static struct path step(const struct search *s, const struct path *from, struct trace_node *node)
{
	const struct trace_node *before = from->node, *ended = NULL;
	const struct trace_node *sibling = s->places[node - s->nodes].before_subtree;
	const bool same_thread = node->thread == before->thread;
	const uint64_t skipped = node->rf_id - before->rf_id - 1;
	uint64_t taken = max_u64(before->id, before->last_input_id);
	bool fits = is_next_id(node, taken, same_thread), in_order;
	const struct path *above = from;
	struct path path = *from;

	/* On one thread, all below the parent have ended. On another, any of them may have. */
	for (int depth = 0; above && above->node->id != node->parent_id && depth < DEPTH_MAX;
	     depth++, above = above->parent) {
		ended = above->node;
		taken = max_u64(taken, ended->last_output_id);
		fits = is_next_id(node, taken, same_thread) || (fits && !same_thread);
		if (same_thread || ended < node)
			note_end(s, &path, ended);
		if (same_thread && (!path.written || path.written < ended))
			path.written = ended;
	}
	if (above && above->node->id != node->parent_id)
		above = NULL;
	if (same_thread && ended && ended->parent_id != node->parent_id)
		fits = false;
	/* The file has a node behind those that ended before it started, and before its parent. */
	in_order = (!path.written || path.written < node) &&
		   (!above || (node < above->node && node->thread == above->node->thread));

	path.node = node;
	path.previous = from;
	path.parent = above;
	if (!in_order)
		path.written = NULL;
	path.merits[BREAKS] -= !in_order || skipped > LOST_MAX;
	path.merits[MISFITS] -= !fits || skipped;
	/* To enter a run here is to leave another, and is known long before the node ends. */
	if (sibling && !(above && s->places[above->node - s->nodes].before_subtree == sibling))
		path.merits[SPLITS] -= sibling != path.ended ? 2 * split_cost(s, sibling) : 0;
	path.merits[CLOSENESS] -= above ? labs(above->node - node) : 0;
	return path;
}

static bool same_ancestors(const struct path *a, const struct path *b)
{
	for (int depth = 0; a != b && depth < DEPTH_MAX; depth++, a = a->parent, b = b->parent)
		if (!a || !b || a->node != b->node)
			return false;
	return true;
}

/*
 * A worse path can still turn out right if it has other ancestors, or if it has used less of the
 * file: the node's children may be in the part between.
 */
static bool dominates(const struct path *a, const struct path *b)
{
	return !is_better(b, a) && (!a->written || (b->written && a->written <= b->written)) &&
	       same_ancestors(a, b);
}

/* @beam has the best first, and then unused paths without a node. */
static void offer(struct path *beam, const struct path *path)
{
	struct path kept[BEAM + 1] = {}, *end = kept;
	bool placed = false;

	if (beam[BEAM - 1].node && !is_better(path, &beam[BEAM - 1]))
		return;
	for (const struct path *old = beam; old < beam + BEAM && old->node; old++) {
		if (dominates(old, path))
			return;
		if (!placed && is_better(path, old)) {
			*end++ = *path;
			placed = true;
		}
		if (!dominates(path, old))
			*end++ = *old;
	}
	if (!placed)
		*end = *path;
	memcpy(beam, kept, BEAM * sizeof(*beam));
}

static void try_steps(const struct search *s, struct path *beam, const struct path *from,
		      struct trace_node *node)
{
	for (int i = 0; i < BEAM && from[i].node && from->node->id < node->id; i++) {
		const struct path path = step(s, &from[i], node);

		offer(beam, &path);
	}
}

/* Counts what the path's own node adds. Without a loader, only the end tells the recorder. */
static void count_node(const struct search *s, struct path *path)
{
	const struct trace_node *node = path->node, *last = s->last;

	if (s->has_loader)
		path->merits[ANCHORS] +=
			is_loader(node) || starts_with(node->name, "ProfilerStep#");
	else
		path->merits[ANCHORS] += node == last;
	path->merits[LAST_NODE] += node == last;
	path->merits[NODES]++;
	path->merits[LATENESS] -= last - node;
}

/* @nodes are sorted by rf_id, and each has a beam in @beams. Returns the best path. */
static const struct path *find_path(const struct search *s, struct trace_node *const *nodes,
				    size_t count, struct path (*beams)[BEAM])
{
	const struct path *best = NULL, *best_earlier = NULL;
	size_t earlier = 0; /* how many have a lower rf_id */

	for (size_t i = 0; i < count; i++) {
		struct path *beam = beams[i];

		if (nodes[i]->rf_id != nodes[earlier]->rf_id) {
			earlier = i;
			best_earlier = best;
		}
		/* To begin late is worse than any one step. */
		beam[0] = (struct path){ nodes[i], .merits[BREAKS] = earlier ? -2 : 0 };
		for (size_t j = earlier; j-- && earlier - j <= PREDECESSORS_MAX &&
					 nodes[i]->rf_id - nodes[j]->rf_id <= LOST_MAX + 1;)
			try_steps(s, beam, beams[j], nodes[i]);
		if (best_earlier)
			try_steps(s, beam, best_earlier, nodes[i]);
		for (int k = 0; k < BEAM && beam[k].node; k++)
			count_node(s, &beam[k]);
		if (!best || is_better(beam, best))
			best = beam;
	}
	return best;
}

static int by_id_and_thread(const void *left, const void *right)
{
	const struct trace_node *a = *(const struct trace_node *const *)left;
	const struct trace_node *b = *(const struct trace_node *const *)right;

	return compare(a->id, b->id)		     ?:
		       compare(a->thread, b->thread) ?:
						       compare(!a->rf_id, !b->rf_id);
}

/* Threads and the root have no rf_id. Keeps one of each that the kept nodes have for a parent. */
static void keep_ancestors(struct trace_node **nodes, size_t count)
{
	struct trace_node *kept = NULL;

	qsort(nodes, count, sizeof(*nodes), by_id_and_thread);
	for (size_t i = 0; i < count; i++) {
		const struct trace_node wanted = { nodes[i]->parent_id,
						   .thread = nodes[i]->thread };
		const struct trace_node *key = &wanted;
		struct trace_node **parent;

		if (nodes[i]->foreign || !nodes[i]->rf_id)
			continue;
		parent = bsearch(&key, nodes, count, sizeof(*nodes), by_id_and_thread);
		if (parent)
			(*parent)->foreign = false;
	}
	for (size_t i = 0; i < count; i++) {
		struct trace_node *node = nodes[i];

		if (node->foreign && node->id != ROOT_ID)
			continue;
		/* Of two with one id, the path's node stays. */
		node->foreign = kept && kept->id == node->id && kept->rf_id;
		if (node->foreign)
			continue;
		if (kept && kept->id == node->id)
			kept->foreign = true;
		kept = node;
	}
}

/* Only a fork repeats an rf_id. It repeats the id too, unless the one node was never written. */
static bool is_forked(struct trace_node *const *nodes, size_t count, bool has_loader)
{
	for (size_t i = 1; i < count; i++)
		if (nodes[i]->rf_id && nodes[i]->rf_id == nodes[i - 1]->rf_id &&
		    (has_loader || nodes[i]->id == nodes[i - 1]->id))
			return true;
	return false;
}

/* @sorted points to all of @nodes, by rf_id. */
static int mark(struct trace_node *nodes, struct trace_node **sorted, size_t count, bool has_loader)
{
	struct search s = { nodes, new_array(count, sizeof(*s.places)), .has_loader = has_loader };
	struct path(*beams)[BEAM] = new_array(count, sizeof(*beams));
	size_t unnumbered = 0;

	if (!s.places || !beams) {
		free(s.places);
		free(beams);
		return no_memory();
	}
	for (size_t i = 0; i < count; i++) {
		nodes[i].foreign = true;
		if (nodes[i].rf_id)
			place_node(&s, &nodes[i]);
		else
			unnumbered++;
	}
	while (s.places[s.last - nodes].before != s.places[s.last - nodes].before_subtree)
		s.last = s.places[s.last - nodes].before;
	for (const struct path *path =
		     find_path(&s, sorted + unnumbered, count - unnumbered, beams);
	     path; path = path->previous)
		path->node->foreign = false;
	keep_ancestors(sorted, count);
	free(s.places);
	free(beams);
	return 0;
}

int trace_mark_forks(struct trace_node *nodes, size_t count)
{
	struct trace_node **sorted = new_array(count, sizeof(*sorted));
	bool has_loader = false;
	int ret;

	if (!sorted)
		return no_memory();
	for (size_t i = 0; i < count; i++) {
		sorted[i] = &nodes[i];
		has_loader |= is_loader(&nodes[i]);
	}
	qsort(sorted, count, sizeof(*sorted), by_rf_id);
	ret = is_forked(sorted, count, has_loader) ? mark(nodes, sorted, count, has_loader) : 0;
	free(sorted);
	return ret;
}
