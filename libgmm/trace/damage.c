// SPDX-License-Identifier: MIT
/* Lists the edits that leave a complete document, with one process's nodes and every parent. */
#include "core/error.h"
#include "trace/read.h"

#define THREADS_SEARCHED 1024

static int replace_text(struct trace_reader *r, uint64_t from, uint64_t to, const char *text,
			bool adds_nodes)
{
	return vec_push(&r->trace->edits,
			(struct trace_edit){ from, to - from, text, .adds_nodes = adds_nodes });
}

/* Sets *@end to the end of the last node that is kept, and *@dropped if other text follows. */
static int drop_forked_nodes(struct trace_reader *r, uint64_t *end, bool *dropped)
{
	struct trace_node *nodes = r->parsed->nodes.at;
	size_t kept = 0;

	*end = r->nodes_start;
	for (size_t i = 0; i < r->doc_end.nodes; i++) {
		*dropped |= nodes[i].forked || nodes[i].bad_separator;
		if (nodes[i].forked)
			continue;
		if (*dropped && replace_text(r, *end, nodes[i].position.byte,
					     kept ? ",\n    " : "\n    ", false))
			return -ENOMEM;
		*dropped = false;
		*end = nodes[i].position.byte + nodes[i].length;
		r->trace->info.recorded |= nodes[i].kind >= NODE_ALLOC;
		nodes[kept++] = nodes[i];
	}
	r->parsed->nodes.count = r->trace->info.nodes = kept;
	return 0;
}

static int by_placeholder_id(const void *left, const void *right)
{
	const struct placeholder *a = left, *b = right;

	return compare(a->id, b->id) ?: compare(a->thread, b->thread);
}

/* Lists the lost parents of @nodes, which are sorted by id, once for each child. */
static int list_lost_parents(struct gmm_trace *trace, const struct trace_node *nodes, size_t count)
{
	VEC(const struct trace_node *) threads = {};
	bool has_root = false;
	int ret = 0;

	for (size_t i = 0; i < count && !ret; i++) {
		struct placeholder lost = { nodes[i].parent_id, ROOT_ID, nodes[i].thread };
		const struct trace_node key = { lost.id };

		has_root |= nodes[i].id == ROOT_ID;
		if (!strcmp(nodes[i].name, THREAD_NAME))
			ret = vec_push(&threads, &nodes[i]);
		if (ret || lost.id <= ROOT_ID ||
		    bsearch(&key, nodes, i + 1, sizeof(key), by_first_u64))
			continue;
		for (size_t t = threads.count; t-- && threads.count - t <= THREADS_SEARCHED;) {
			if (threads.at[t]->thread == lost.thread && threads.at[t]->id < lost.id) {
				lost.parent_id = threads.at[t]->id;
				break;
			}
		}
		ret = vec_push(&trace->placeholders, lost);
	}
	free(threads.at);
	if (ret || has_root)
		return ret;
	return vec_push(&trace->placeholders, (struct placeholder){ ROOT_ID, ROOT_ID });
}

/*
 * A node is written when it ends, so truncation loses the root and the nodes that were running, and
 * stopping the observer loses the latter. Other tools see only what they can reach from the root.
 */
static int add_parents(struct gmm_trace *trace, struct parsed_trace *parsed)
{
	size_t count = 0;
	int ret;

	vec_sort(&parsed->nodes, by_first_u64);
	ret = list_lost_parents(trace, parsed->nodes.at, parsed->nodes.count);
	if (ret || !trace->placeholders.count)
		return ret;
	vec_sort(&trace->placeholders, by_placeholder_id);
	for (size_t i = 0; i < trace->placeholders.count && !ret; i++) {
		const struct placeholder lost = trace->placeholders.at[i];

		if (count && lost.id == trace->placeholders.at[count - 1].id)
			continue;
		trace->placeholders.at[count++] = lost;
		ret = vec_push(&parsed->nodes, (struct trace_node){ lost.id, lost.parent_id,
								    .name = PLACEHOLDER_NAME });
	}
	trace->info.added_nodes = trace->placeholders.count = count;
	return ret;
}

static int warn_of_damage(struct trace_reader *r, size_t forked, bool truncated)
{
	const uint64_t nodes = r->trace->info.nodes;
	int ret = 0;

	if (r->unescaped_names > NAME_WARNINGS_MAX)
		ret = trace_warn(r, "in all, %" PRIu64 " names are not escaped",
				 r->unescaped_names);
	if (!ret && forked)
		ret = trace_warn(
			r,
			"forked processes, such as a DataLoader's workers, wrote %zu of the "
			"file's nodes, which are left out",
			forked);
	else if (!ret && r->first_bad_separator.line)
		ret = trace_warn(r, POS_FORMAT ": the nodes are not separated by one comma",
				 POS_ARGS(r->first_bad_separator));
	if (!ret && truncated && !r->written_after_end)
		ret = trace_warn(r,
				 POS_FORMAT ": the file is cut off after %" PRIu64 " whole node%s",
				 POS_ARGS(r->truncated_at), nodes, nodes == 1 ? "" : "s");
	return ret;
}

int trace_fix_damage(struct trace_reader *r, bool truncated)
{
	const struct document_end *doc_end = &r->doc_end;
	const size_t written = r->parsed->nodes.count;
	bool dropped = false;
	uint64_t end;
	int ret = trace_mark_forks(r->parsed->nodes.at, doc_end->nodes);

	if (!ret)
		ret = drop_forked_nodes(r, &end, &dropped);
	if (!ret && (truncated || r->by_observer))
		ret = add_parents(r->trace, r->parsed);
	if (!ret && (dropped || doc_end->bad_separator))
		ret = replace_text(r, end, doc_end->nodes_end, "", true);
	else if (!ret && r->trace->placeholders.count)
		ret = replace_text(r, end, end, "", true);
	if (!ret && truncated)
		ret = replace_text(r, doc_end->complete_to.byte, r->in.length, doc_end->closing,
				   false);
	return ret ?: warn_of_damage(r, written - r->trace->info.nodes, truncated);
}
