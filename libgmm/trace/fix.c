// SPDX-License-Identifier: MIT
/* gmm_trace_fix(): copies a trace to a temporary file, applying the edits listed at its open. */
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "core/error.h"
#include "io/tmpfile.h"
#include "trace/trace.h"

struct trace_copy {
	struct trace_input from;
	gzFile to;
	uint32_t crc; /* of the source text consumed so far */
};

static int fail_changed(void)
{
	return fail(-EBADMSG, "the trace's file has changed since it was read");
}

static int put(struct trace_copy *c, const char *bytes, size_t size)
{
	return gzfwrite(bytes, 1, size, c->to) == size ? 0 : fail_errno("write");
}

/* Consumes the source up to offset @end, and copies it if @keep. */
static int consume(struct trace_copy *c, uint64_t end, bool keep)
{
	struct trace_input *from = &c->from;
	int ret = 0;

	while (!ret && from->position.byte < end) {
		size_t size = min_u64(from->end - from->at, end - from->position.byte);

		if (!size) {
			ret = from->ended ? fail_changed() : trace_input_fill(from);
			continue;
		}
		c->crc = crc32(c->crc, (const Bytef *)from->at, size);
		ret = keep ? put(c, from->at, size) : 0;
		trace_input_advance(from, from->at + size);
	}
	return ret;
}

#define NO_TENSORS "{\"values\": [], \"shapes\": [], \"types\": [], \"strides\": []}"
#define ATTRIBUTE(name, type, value) \
	"{\"name\": \"" name "\", \"type\": \"" type "\", \"value\": " value "}"

/* Each format takes the id, the name, the parent and the thread. Scope 7 is an annotation. */
/* clang-format off */
#define FLAT_NODE \
	"{\"id\": %" PRIu64 ", \"name\": \"%s\", \"parent\": %" PRIu64 ", \"rf_id\": 0, " \
	"\"fw_parent\": 0, \"seq_id\": -1, \"scope\": 7, \"tid\": %" PRIu32 ", \"fw_tid\": 0, " \
	"\"op_schema\": \"\", \"inputs\": [], \"input_shapes\": [], \"input_types\": [], " \
	"\"outputs\": [], \"output_shapes\": [], \"output_types\": []}"
#define NESTED_NODE \
	"{\"id\": %" PRIu64 ", \"name\": \"%s\", \"ctrl_deps\": %" PRIu64 ", " \
	"\"inputs\": " NO_TENSORS ", \"outputs\": " NO_TENSORS ", \"attrs\": [" \
	ATTRIBUTE("rf_id", "uint64", "0") "," \
	ATTRIBUTE("fw_parent", "uint64", "0") "," \
	ATTRIBUTE("seq_id", "int64", "-1") "," \
	ATTRIBUTE("scope", "uint64", "7") "," \
	ATTRIBUTE("tid", "uint64", "%" PRIu32) "," \
	ATTRIBUTE("fw_tid", "uint64", "0") "," \
	ATTRIBUTE("op_schema", "string", "\"\"") "," \
	ATTRIBUTE("kernel_backend", "string", "\"\"") "," \
	ATTRIBUTE("kernel_file", "string", "\"\"") "," \
	ATTRIBUTE("tensor_range", "string", "\"\"") "]}"
/* clang-format on */

static int put_placeholders(const struct gmm_trace *trace, struct trace_copy *c)
{
	const bool flat = !strcmp(trace->info.schema, "1.0.1");

	for (size_t i = 0; i < trace->placeholders.count; i++) {
		const struct placeholder *node = &trace->placeholders.at[i];

		if (gzprintf(c->to, flat ? "%s\n    " FLAT_NODE : "%s\n    " NESTED_NODE,
			     i || trace->info.nodes ? "," : "", node->id,
			     node->id == ROOT_ID ? ROOT_NAME : PLACEHOLDER_NAME, node->parent_id,
			     node->thread) <= 0)
			return fail_errno("write");
	}
	return 0;
}

static int apply_edit(const struct gmm_trace *trace, struct trace_copy *c,
		      const struct trace_edit *edit)
{
	char digits[24];
	const char *text = edit->text ? edit->text : digits;
	int ret = consume(c, edit->byte, true);

	snprintf(digits, sizeof(digits), "%" PRIu64, edit->id);
	if (!ret && edit->adds_nodes)
		ret = put_placeholders(trace, c);
	if (!ret)
		ret = put(c, text, strlen(text));
	return ret ? ret : consume(c, edit->byte + edit->length, false);
}

static int copy_text(const struct gmm_trace *trace, struct trace_copy *c)
{
	int ret = trace_input_open(&c->from, trace->path);

	if (ret)
		ret = fail_in(ret, "%s", trace->path);
	for (size_t i = 0; i < trace->edits.count && !ret; i++)
		if (trace->edits.at[i].byte >= c->from.position.byte)
			ret = apply_edit(trace, c, &trace->edits.at[i]);
	if (!ret)
		ret = consume(c, trace->length, true);
	if (!ret && c->crc != trace->crc)
		ret = fail_changed();
	trace_input_close(&c->from);
	return ret;
}

static int write_text(const struct gmm_trace *trace, const struct tmp_file *tmp, bool gzip)
{
	int fd = fcntl(tmp->fd, F_DUPFD_CLOEXEC, 0), ret;
	struct trace_copy c = {};

	if (fd < 0)
		return fail_errno("write");
	c.to = gzdopen(fd, gzip ? "w" : "wT");
	if (!c.to) {
		close(fd);
		return no_memory();
	}
	gzbuffer(c.to, 128 * KIB);
	ret = copy_text(trace, &c);
	if (gzclose(c.to) != Z_OK && !ret)
		ret = fail_errno("write");
	return ret;
}

static int replace_file(const struct gmm_trace *trace, char *path, const struct stat *old,
			bool gzip)
{
	struct dir dir = { .durable = true };
	struct tmp_file tmp = { -1 };
	const char *name = basename(path);
	int ret = dir_open(&dir, dirname(strdupa(path)));

	if (ret)
		return ret;
	ret = tmpfile_open(&tmp, &dir, name, old);
	if (!ret)
		ret = write_text(trace, &tmp, gzip);
	if (!ret)
		ret = tmpfile_sync(&tmp, &dir);
	if (!ret)
		ret = tmpfile_close(&tmp, &dir);
	if (!ret)
		ret = tmpfile_rename(&tmp, &dir, name);
	if (!ret) {
		tmpfile_keep(&tmp);
		ret = dir_sync(&dir);
	}
	tmpfile_discard(&tmp, &dir);
	dir_close(&dir);
	return ret;
}

/* Replacing such a file would leave its recorder writing to an unlinked one. */
static bool is_being_recorded(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	bool locked;

	if (fd < 0)
		return false;
	locked = flock(fd, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
	close(fd);
	return locked;
}

static int fix(const struct gmm_trace *trace, const char *path)
{
	const char *suffix = strrchr(path, '.');
	char target[PATH_MAX];
	struct stat old = {};

	if (!trace->path)
		return fail(-EINVAL, "the trace is read twice, so it must be a regular file");
	if (stat(path, &old) && errno != ENOENT)
		return fail_errno("stat it");
	if (old.st_mode ? !S_ISREG(old.st_mode) : !*path || path[strlen(path) - 1] == '/')
		return fail(-EINVAL, "this is not the name of a regular file");
	if (!old.st_mode && !lstat(path, &(struct stat){}))
		return fail(-ENOENT, "this is a dangling symbolic link");
	if (old.st_mode && eaccess(path, W_OK))
		return fail_errno("write it");
	if (is_being_recorded(path))
		return fail(-EEXIST, "a process is recording to it; name another file");
	/* A symbolic link is kept, and its target is replaced. */
	if (!old.st_mode)
		snprintf(target, sizeof(target), "%s", path);
	else if (!realpath(path, target))
		return fail_errno("stat it");
	return replace_file(trace, target, &old, suffix && !strcmp(suffix, ".gz"));
}

int gmm_trace_fix(const struct gmm_trace *trace, const char *path)
{
	int ret;

	if (!trace || !path)
		return fail_null();
	ret = fix(trace, path);
	return ret ? fail_in(ret, "%s", path) : 0;
}
