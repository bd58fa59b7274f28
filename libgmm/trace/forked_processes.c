// SPDX-License-Identifier: MIT
/*
 * A process that is forked while PyTorch's observer runs, such as a DataLoader's worker, inherits
 * the observer, its counters and its unflushed buffer, and keeps writing to the same file. No node
 * names its process, and the ids of different processes collide.
 *
 * Within one process rf_id counts the nodes as they start, and a node's id is one above the highest
 * that any node, tensor or storage has so far. So the recording process is one path through the
 * nodes, by increasing rf_id, and the Viterbi algorithm finds the path that fits those rules best.
 *
 * The counters can agree in two processes. But each process writes a buffer at a time, so the file
 * consists of *runs* of nodes that ended consecutively, and a path should not split a run.
 */
#include "core/error.h"
#include "trace/trace.h"

#define BEAM 8 /* paths kept for each node */
#define PREDECESSORS_MAX 128 /* predecessors tried for each node */
#define DEPTH_MAX 64 /* ancestors followed */
#define DESCENT_MAX 8 /* nodes that start between the ends of two in a run */
#define LOST_MAX 4 /* nodes in a row that were still running when the observer stopped */

/*
 * libstdc++ flushes its buffer on a string of 1 KiB or more, here a node and the indent before it.
 * So the file seldom changes writers after a shorter node.
 */
#define UNBUFFERED_LENGTH 1016
#define BUFFERED_SPLIT_COST 16

/* The components of a path's score, the most significant first. Penalties are negative. */
enum score_component {
	ANCHORS, /* nodes that only the recording process writes */
	BREAKS, /* steps that no running observer can make */
	LAST_NODE, /* the path has the last node to start in the tree that was written last */
	MISMATCHES, /* steps that only a lost node or a race between threads explains */
	SPLITS, /* places where the path enters or leaves a run in the middle */
	NODES,
	CLOSENESS, /* of nodes to their parents, in the file */
	LATENESS, /* in the file: since the fork, a child mostly writes before its parent */
	NR_SCORES,
};

/* A path that ends in @node. */
struct viterbi_path {
	struct trace_node *node;
	const struct viterbi_path *previous;
	const struct viterbi_path *parent; /* the path that ends in the node's parent, if known */
	const struct trace_node *written; /* of the nodes known to have ended, the last written */
	const struct trace_node *ended; /* the node that is assumed to have ended last */
	int64_t score[NR_SCORES];
};

/* A node's place in its run. Threads and the root, which have no rf_id, are in none. */
struct run_link {
	const struct trace_node *before; /* NULL if the node begins the run */
	const struct trace_node *before_subtree; /* the last earlier node outside its subtree */
	uint64_t last_rf_id, last_id; /* the highest in its subtree, within the run */
	bool followed;
};

struct fork_search {
	const struct trace_node *nodes;
	struct run_link *links; /* by node */
	/* The last node in the file with an rf_id; later, that node's last descendant. */
	const struct trace_node *last;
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

/* Whether the leaf @node can be the first to end after @before, whose run link is @prior. */
static bool follows(const struct trace_node *node, const struct trace_node *before,
		    const struct run_link *prior)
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
static void add_to_run(struct fork_search *s, const struct trace_node *node)
{
	const struct trace_node *before = s->last, *outside = before;
	struct run_link *link = &s->links[node - s->nodes], *prior;

	s->last = node;
	link->last_rf_id = node->rf_id;
	link->last_id = max_u64(node->id, max_u64(node->last_input_id, node->last_output_id));
	if (!before)
		return;
	prior = &s->links[before - s->nodes];
	if (before->parent_id == node->id && before->rf_id > node->rf_id) {
		link->last_rf_id = prior->last_rf_id;
		link->last_id = max_u64(link->last_id, prior->last_id);
		while (outside && outside->rf_id > node->rf_id)
			outside = s->links[outside - s->nodes].before_subtree;
	} else if (!follows(node, before, prior)) {
		return;
	}
	link->before = before;
	link->before_subtree = outside;
	prior->followed = true;
}

static int by_rf_id(const void *left, const void *right)
{
	const struct trace_node *a = *(const struct trace_node *const *)left;
	const struct trace_node *b = *(const struct trace_node *const *)right;

	return compare(a->rf_id, b->rf_id) ?: compare(a->id, b->id) ?: compare(a, b);
}

static bool is_better(const struct viterbi_path *a, const struct viterbi_path *b)
{
	for (int i = 0; i < NR_SCORES; i++)
		if (a->score[i] != b->score[i])
			return a->score[i] > b->score[i];
	return false;
}

/* Returns the penalty for ending a run after @node, which may be NULL. */
static int split_cost(const struct fork_search *s, const struct trace_node *node)
{
	if (!node || !s->links[node - s->nodes].followed)
		return 0;
	return node->length >= UNBUFFERED_LENGTH ? 1 : BUFFERED_SPLIT_COST;
}

static void note_end(const struct fork_search *s, struct viterbi_path *path,
		     const struct trace_node *node)
{
	const struct run_link *link = &s->links[node - s->nodes];

	if (link->before != path->ended) {
		path->score[SPLITS] -= split_cost(s, path->ended);
		if (link->before != link->before_subtree)
			path->score[SPLITS] -= split_cost(s, link->before);
	}
	path->ended = node;
}

/* Extends @from by @node, whose rf_id and id are both higher. */
static struct viterbi_path extend_path(const struct fork_search *s, const struct viterbi_path *from,
				       struct trace_node *node)
{
	const struct trace_node *before = from->node, *ended = NULL;
	const struct trace_node *sibling = s->links[node - s->nodes].before_subtree;
	const bool same_thread = node->thread == before->thread;
	const uint64_t skipped = node->rf_id - before->rf_id - 1;
	uint64_t taken = max_u64(before->id, before->last_input_id);
	bool fits = is_next_id(node, taken, same_thread), in_order;
	const struct viterbi_path *above = from;
	struct viterbi_path path = *from;

	/* On one thread, all nodes below the parent have ended. On another, any may have. */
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
	/* A node is written after those that ended before it started, and before its parent. */
	in_order = (!path.written || path.written < node) &&
		   (!above || (node < above->node && node->thread == above->node->thread));

	path.node = node;
	path.previous = from;
	path.parent = above;
	if (!in_order)
		path.written = NULL;
	path.score[BREAKS] -= !in_order || skipped > LOST_MAX;
	path.score[MISMATCHES] -= !fits || skipped;
	/* Entering a run here leaves another, which is known long before the node ends. */
	if (sibling && !(above && s->links[above->node - s->nodes].before_subtree == sibling))
		path.score[SPLITS] -= sibling != path.ended ? 2 * split_cost(s, sibling) : 0;
	path.score[CLOSENESS] -= above ? labs(above->node - node) : 0;
	return path;
}

static bool same_ancestors(const struct viterbi_path *a, const struct viterbi_path *b)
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
static bool dominates(const struct viterbi_path *a, const struct viterbi_path *b)
{
	return !is_better(b, a) && (!a->written || (b->written && a->written <= b->written)) &&
	       same_ancestors(a, b);
}

/* Inserts @path into @beam, which is sorted best first. Unused entries have no node. */
static void beam_insert(struct viterbi_path *beam, const struct viterbi_path *path)
{
	struct viterbi_path kept[BEAM + 1] = {}, *end = kept;
	bool placed = false;

	if (beam[BEAM - 1].node && !is_better(path, &beam[BEAM - 1]))
		return;
	for (const struct viterbi_path *old = beam; old < beam + BEAM && old->node; old++) {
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

static void try_steps(const struct fork_search *s, struct viterbi_path *beam,
		      const struct viterbi_path *from, struct trace_node *node)
{
	for (int i = 0; i < BEAM && from[i].node && from->node->id < node->id; i++) {
		const struct viterbi_path path = extend_path(s, &from[i], node);

		beam_insert(beam, &path);
	}
}

/* Scores the path's own node. Without a DataLoader, only the last node is an anchor. */
static void score_node(const struct fork_search *s, struct viterbi_path *path)
{
	const struct trace_node *node = path->node, *last = s->last;

	if (s->has_loader)
		path->score[ANCHORS] += is_loader(node) || starts_with(node->name, "ProfilerStep#");
	else
		path->score[ANCHORS] += node == last;
	path->score[LAST_NODE] += node == last;
	path->score[NODES]++;
	path->score[LATENESS] -= last - node;
}

/* Returns the best path. @nodes are sorted by rf_id, and each has a beam in @beams. */
static const struct viterbi_path *find_path(const struct fork_search *s,
					    struct trace_node *const *nodes, size_t count,
					    struct viterbi_path (*beams)[BEAM])
{
	const struct viterbi_path *best = NULL, *best_earlier = NULL;
	size_t earlier = 0; /* the number of nodes with a lower rf_id */

	for (size_t i = 0; i < count; i++) {
		struct viterbi_path *beam = beams[i];

		if (nodes[i]->rf_id != nodes[earlier]->rf_id) {
			earlier = i;
			best_earlier = best;
		}
		/* Starting late is worse than any one step. */
		beam[0] = (struct viterbi_path){ nodes[i], .score[BREAKS] = earlier ? -2 : 0 };
		for (size_t j = earlier; j-- && earlier - j <= PREDECESSORS_MAX &&
					 nodes[i]->rf_id - nodes[j]->rf_id <= LOST_MAX + 1;)
			try_steps(s, beam, beams[j], nodes[i]);
		if (best_earlier)
			try_steps(s, beam, best_earlier, nodes[i]);
		for (int k = 0; k < BEAM && beam[k].node; k++)
			score_node(s, &beam[k]);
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

/* Threads and the root have no rf_id. Keeps one copy of each that is a kept node's parent. */
static void keep_ancestors(struct trace_node **nodes, size_t count)
{
	struct trace_node *kept = NULL;

	qsort(nodes, count, sizeof(*nodes), by_id_and_thread);
	for (size_t i = 0; i < count; i++) {
		const struct trace_node wanted = { nodes[i]->parent_id,
						   .thread = nodes[i]->thread };
		const struct trace_node *key = &wanted;
		struct trace_node **parent;

		if (nodes[i]->forked || !nodes[i]->rf_id)
			continue;
		parent = bsearch(&key, nodes, count, sizeof(*nodes), by_id_and_thread);
		if (parent)
			(*parent)->forked = false;
	}
	for (size_t i = 0; i < count; i++) {
		struct trace_node *node = nodes[i];

		if (node->forked && node->id != ROOT_ID)
			continue;
		/* Of two nodes with one id, the one on the path is kept. */
		node->forked = kept && kept->id == node->id && kept->rf_id;
		if (node->forked)
			continue;
		if (kept && kept->id == node->id)
			kept->forked = true;
		kept = node;
	}
}

/* Only a fork repeats an rf_id. It repeats the id too, unless one node was never written. */
static bool is_forked(struct trace_node *const *nodes, size_t count, bool has_loader)
{
	for (size_t i = 1; i < count; i++)
		if (nodes[i]->rf_id && nodes[i]->rf_id == nodes[i - 1]->rf_id &&
		    (has_loader || nodes[i]->id == nodes[i - 1]->id))
			return true;
	return false;
}

/* @sorted points to all of @nodes, in order of rf_id. */
static int mark_forked(struct trace_node *nodes, struct trace_node **sorted, size_t count,
		       bool has_loader)
{
	struct fork_search s = { nodes, new_array(count, sizeof(*s.links)),
				 .has_loader = has_loader };
	struct viterbi_path(*beams)[BEAM] = new_array(count, sizeof(*beams));
	size_t unnumbered = 0;

	if (!s.links || !beams) {
		free(s.links);
		free(beams);
		return no_memory();
	}
	for (size_t i = 0; i < count; i++) {
		nodes[i].forked = true;
		if (nodes[i].rf_id)
			add_to_run(&s, &nodes[i]);
		else
			unnumbered++;
	}
	while (s.links[s.last - nodes].before != s.links[s.last - nodes].before_subtree)
		s.last = s.links[s.last - nodes].before;
	for (const struct viterbi_path *path =
		     find_path(&s, sorted + unnumbered, count - unnumbered, beams);
	     path; path = path->previous)
		path->node->forked = false;
	keep_ancestors(sorted, count);
	free(s.links);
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
	ret = is_forked(sorted, count, has_loader) ? mark_forked(nodes, sorted, count, has_loader) :
						     0;
	free(sorted);
	return ret;
}
