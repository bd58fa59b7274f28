// SPDX-License-Identifier: MIT
/* A conversion passes each tensor through two fixed buffers, a piece at a time. */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert.h"

/* Bytes of the source. A cast widens them by 8 at most, and every piece is whole chunks. */
#define PIECE_SIZE ((size_t)2 << 20)
#define MOST_WIDENING 8

struct buffer {
	gmm_id id;
	void *addr;
};

struct conversion {
	const struct args *args;
	struct gmm_checkpoint *source;
	struct target target;
	struct plan plan;
	struct gmm *gmm;
	struct gmm_stream *stream;
	struct gmm_writer *writer;
	struct buffer in, out;
	uint64_t done;
	char model[PATH_MAX]; /* the source's folder if it has a config.json, else empty */
};

static int buffer_alloc(struct gmm *gmm, size_t size, struct buffer *buffer)
{
	int ret = gmm_alloc(gmm, size, NULL, &buffer->id);

	return ret ? ret : gmm_address(gmm, buffer->id, &buffer->addr);
}

static int write_piece(struct conversion *c, size_t index, uint32_t from, size_t size)
{
	uint32_t to = c->plan.entries[index].dtype;
	struct gmm_tensor in, out;
	int64_t count;

	if (from == to)
		return gmm_writer_write(c->writer, index, c->in.addr, size);
	count = size / (gmm_dtype_bits(from) / 8);
	return gmm_tensor_init(&in, c->in.id, from, 1, &count) ||
	       gmm_tensor_init(&out, c->out.id, to, 1, &count) ||
	       gmm_cast(c->stream, &out, &in, NULL) || gmm_stream_sync(c->stream) ||
	       gmm_writer_write(c->writer, index, c->out.addr, count * (gmm_dtype_bits(to) / 8));
}

static int write_tensor(struct conversion *c, size_t index, const struct gmm_entry *entry)
{
	size_t size;

	for (uint64_t at = 0; at < entry->bytes; at += size) {
		size = entry->bytes - at < PIECE_SIZE ? entry->bytes - at : PIECE_SIZE;
		if (caught_signal())
			return complain("interrupted; nothing was written");
		if (gmm_checkpoint_read(c->source, index, at, c->in.addr, size,
					c->args->load_flags) ||
		    write_piece(c, index, entry->dtype, size))
			return report_failure();
		c->done += size;
		progress_show(NULL, c->done, c->plan.bytes_in);
	}
	return EXIT_SUCCESS;
}

static int write_weights(struct conversion *c, uint32_t *caveats)
{
	struct gmm_entry entry = { .size = sizeof(entry) };

	if (gmm_open(HOST_ONLY, &c->gmm) || gmm_stream_create(c->gmm, NULL, &c->stream) ||
	    buffer_alloc(c->gmm, PIECE_SIZE, &c->in) ||
	    buffer_alloc(c->gmm, PIECE_SIZE * MOST_WIDENING, &c->out) ||
	    gmm_writer_create(c->gmm, c->target.path, c->plan.entries, c->plan.count,
			      GMM_OPTS(gmm_save_opts, .metadata = c->plan.metadata,
				       .shard_size = c->args->shard_size, .caveats = caveats),
			      &c->writer))
		return report_failure();

	progress_begin("converting");
	for (size_t i = 0; !gmm_checkpoint_entry(c->source, i, &entry); i++) {
		if (!entry.view_of && write_tensor(c, i, &entry)) {
			gmm_writer_abort(c->writer);
			return EXIT_FAILURE;
		}
	}
	if (gmm_writer_commit(c->writer))
		return report_failure();
	progress_end();
	return EXIT_SUCCESS;
}

/* Where the tensors are, which in the Hugging Face cache is not the folder that was named. */
static void find_model(struct conversion *c)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *src = c->args->operands[0];
	char path[PATH_MAX + sizeof("/config.json")];

	if (!(is_folder(src) || ends_with(src, ".index.json")) ||
	    gmm_checkpoint_entry(c->source, 0, &entry))
		return;
	snprintf(path, sizeof(path), "%s", entry.file);
	snprintf(c->model, sizeof(c->model), "%s", dirname(path));
	snprintf(path, sizeof(path), "%s/config.json", c->model);
	if (access(path, F_OK))
		*c->model = '\0';
}

static int report(const struct conversion *c, json_t *copied, uint32_t caveats)
{
	const struct plan *plan = &c->plan;
	bool atomic = !(caveats & GMM_SAVED_NOT_ATOMIC);
	size_t files = json_array_size(copied);

	if (!atomic)
		complain("%s: this mount refuses rename, so the write was not atomic",
			 c->args->operands[1]);
	if (c->args->json)
		return print_json(json_pack(
			"{s:I, s:I, s:O, s:b}", "tensors", (json_int_t)plan->count, "bytes",
			(json_int_t)plan->bytes_out, "copied", copied, "atomic", atomic));
	printf("%zu tensor%s, %s, written to ", plan->count, plural(plan->count),
	       size_of(plan->bytes_out));
	print_escaped(stdout, c->args->operands[1]);
	if (files)
		printf(" with %zu other file%s", files, plural(files));
	putchar('\n');
	return EXIT_SUCCESS;
}

static int convert(struct conversion *c)
{
	const char *dst = c->args->operands[1];
	uint32_t caveats = 0;
	bool made = false;
	json_t *copied;
	int status;

	if (c->target.in_folder && !is_folder(dst)) {
		if (mkdir(dst, 0777))
			return complain("%s: cannot make this folder: %m", dst);
		made = true;
	}
	status = write_weights(c, &caveats);
	if (status) {
		if (made)
			rmdir(dst);
		return status;
	}

	copied = json_array();
	if (*c->model && is_folder(dst))
		status = copy_model_files(c->model, dst, c->args->dtype, copied);
	if (!status)
		status = report(c, copied, caveats);
	json_decref(copied);
	return status;
}

int cmd_convert(const struct args *args)
{
	struct conversion c = { .args = args };
	int status;

	if (gmm_checkpoint_open(args->operands[0], &c.source))
		return report_failure();
	find_model(&c);
	catch_signals();
	if (warn_if_rewritten(c.source) && !(args->load_flags & GMM_LOAD_NO_VERIFY))
		status = complain(
			"damage would get new checksums; add --no-verify to convert it as it is");
	else
		status = target_choose(&c.target, args, c.source);
	if (!status)
		status = plan_make(&c.plan, c.source, args->dtype, *c.model || c.target.keeps_name);
	if (!status)
		status = convert(&c);

	gmm_close(c.gmm);
	plan_release(&c.plan);
	gmm_checkpoint_close(c.source);
	return status;
}
