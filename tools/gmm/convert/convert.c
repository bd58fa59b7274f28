// SPDX-License-Identifier: MIT
/* gmm convert: passes each tensor through a fixed buffer, a chunk at a time. */
#include <errno.h>
#include <unistd.h>

#include "convert.h"

/* In bytes of the source, and a multiple of the checksums' chunks. A cast widens by at most 8. */
#define CHUNK_SIZE ((size_t)2 << 20)
#define MAX_WIDENING 8

struct conversion {
	const struct args *args;
	struct model model;
	struct stage stage;
	struct gmm *gmm;
	void *buffer;
	uint64_t done, total;
	uint32_t caveats;
	json_t *copied;
};

static int check_interrupt(void)
{
	return caught_signal() ? complain("interrupted; nothing was written") : EXIT_SUCCESS;
}

/* A loader casts even a --keep tensor to the configuration's dtype, so its values must fit. */
static void check_kept_fits(struct conversion *c, struct weights *w, size_t index, uint64_t first,
			    size_t count)
{
	if (gmm_checkpoint_read_cast(w->source, w->plan.origins[index].index, first, c->buffer,
				     count, c->args->dtype, GMM_LOAD_NO_VERIFY) != -ERANGE)
		return;
	w->plan.new_config_dtype = false;
	complain("\"%s\" is too large for %s, so the configuration keeps its dtype",
		 w->plan.entries[index].name, gmm_dtype_name(c->args->dtype));
}

static int write_chunk(struct conversion *c, struct weights *w, size_t index, uint32_t from,
		       uint64_t at, size_t size)
{
	const uint32_t to = w->plan.entries[index].dtype, flags = c->args->load_flags;
	const size_t width = gmm_dtype_bits(from) / 8, origin = w->plan.origins[index].index;
	int ret;

	if (w->plan.origins[index].kept && w->plan.new_config_dtype && c->model.with_other_files &&
	    torch_name(c->args->dtype))
		check_kept_fits(c, w, index, at / width, size / width);
	if (from == to) {
		ret = gmm_checkpoint_read(w->source, origin, at, c->buffer, size,
					  flags & GMM_LOAD_NO_VERIFY);
	} else {
		ret = gmm_checkpoint_read_cast(w->source, origin, at / width, c->buffer,
					       size / width, to, flags);
		size = size / width * (gmm_dtype_bits(to) / 8);
	}
	if (ret == -ERANGE)
		return complain("%s with --saturate, or exempt it with --keep", gmm_last_error());
	if (ret || gmm_writer_write(w->writer, index, c->buffer, size))
		return report_failure();
	return EXIT_SUCCESS;
}

static int write_tensor(struct conversion *c, struct weights *w, size_t index,
			const struct gmm_entry *entry)
{
	size_t size;

	for (uint64_t at = 0; at < entry->bytes; at += size) {
		size = entry->bytes - at < CHUNK_SIZE ? entry->bytes - at : CHUNK_SIZE;
		if (check_interrupt() || write_chunk(c, w, index, entry->dtype, at, size))
			return EXIT_FAILURE;
		c->done += size;
		progress_show(NULL, c->done, c->total);
	}
	return EXIT_SUCCESS;
}

/* A read of one tensor cannot check a zip member's CRC, and damage must not get valid checksums. */
static int check_crcs(struct conversion *c, const struct weights *w)
{
	bool any = false;

	for (size_t i = 0; i < w->plan.count; i++)
		any |= w->plan.origins[i].entry.flags & GMM_ENTRY_CRC32;
	if (!any || (c->args->load_flags & GMM_LOAD_NO_VERIFY) ||
	    !gmm_checkpoint_verify(c->gmm, w->source,
				   GMM_OPTS(gmm_load_opts, .progress = cancel_commit_on_signal)))
		return EXIT_SUCCESS;
	return check_interrupt() ?: report_failure();
}

/* Leaves the commit to the caller. gmm_close() aborts the writers that are left. */
static int write_weights(struct conversion *c, struct weights *w)
{
	if (check_crcs(c, w) || (w->staged && stage_path(&c->stage, w->target)))
		return EXIT_FAILURE;
	if (gmm_writer_create(c->gmm, w->target, w->plan.entries, w->plan.count,
			      GMM_OPTS(gmm_save_opts, .metadata = w->plan.metadata,
				       .flags = w->plan.save_flags, .shard_size = w->shard_size,
				       .index_extras = w->plan.index_text, .caveats = &c->caveats,
				       .progress = cancel_commit_on_signal),
			      &w->writer))
		return report_failure();
	for (size_t i = 0; i < w->plan.count; i++)
		if (!w->plan.entries[i].view_of && write_tensor(c, w, i, &w->plan.origins[i].entry))
			return EXIT_FAILURE;
	return EXIT_SUCCESS;
}

static int commit(struct conversion *c)
{
	for (struct weights *w = c->model.weights; w; w = w->next) {
		if (gmm_writer_commit(w->writer)) {
			report_failure();
			if (w == c->model.weights)
				return EXIT_FAILURE;
			goto partly;
		}
		if (index_finish(w, &c->stage))
			goto partly;
	}
	if (!stage_commit(&c->stage))
		return EXIT_SUCCESS;
partly:
	return complain("%s is only partly written; convert it again", c->args->operands[1]);
}

static int write_model(struct conversion *c)
{
	c->buffer = malloc(CHUNK_SIZE * MAX_WIDENING);
	c->copied = json_array();
	if (!c->buffer || !c->copied)
		return out_of_memory();
	if (gmm_open(HOST_ONLY, &c->gmm))
		return report_failure();

	progress_begin("converting");
	for (struct weights *w = c->model.weights; w; w = w->next)
		if (write_weights(c, w))
			return EXIT_FAILURE;
	if (copy_model_files(&c->model, &c->stage, c->args->dtype, c->copied) ||
	    check_interrupt() || commit(c))
		return EXIT_FAILURE;
	progress_end();
	return EXIT_SUCCESS;
}

static int report(const struct conversion *c)
{
	bool atomic = !(c->caveats & GMM_SAVED_NOT_ATOMIC);
	size_t files = json_array_size(c->copied), tensors = 0;
	char others[48] = "";
	uint64_t bytes = 0;

	for (const struct weights *w = c->model.weights; w; w = w->next) {
		tensors += w->plan.count;
		bytes += w->plan.bytes_out;
	}
	if (!atomic)
		complain("%s: this mount refuses rename, so the write was not atomic",
			 c->args->operands[1]);
	if (c->args->json)
		return print_json(json_pack("{s:I, s:I, s:O, s:b}", "tensors", (json_int_t)tensors,
					    "bytes", (json_int_t)bytes, "copied", c->copied,
					    "atomic", atomic));
	if (files)
		snprintf(others, sizeof(others), " with %zu other file%s", files, plural(files));
	print_line("%zu tensor%s, %s, written to %s%s", tensors, plural(tensors), size_of(bytes),
		   c->args->operands[1], others);
	return EXIT_SUCCESS;
}

static bool matches_any(const struct model *model, const char *pattern)
{
	for (const struct weights *w = model->weights; w; w = w->next)
		for (size_t i = 0; i < w->plan.count; i++)
			if (name_matches(pattern, w->plan.entries[i].name))
				return true;
	return false;
}

static int prepare(struct conversion *c)
{
	const struct args *args = c->args;
	const char *dst = args->operands[1];

	if (is_url(dst))
		return complain(
			"gmm cannot write to a URL; name a directory, such as a mount of that bucket");
	if (args->shard_size && !is_dir(dst) && !access(dst, F_OK))
		return complain("%s: shards need a directory, and this is a file", dst);
	if (model_open(&c->model, args, destination_is_dir(args)))
		return EXIT_FAILURE;
	for (struct weights *w = c->model.weights; w; w = w->next) {
		if (plan_make(w, &c->model, args) || destination_choose(w, &c->model, args))
			return EXIT_FAILURE;
		c->total += w->plan.bytes_in;
	}
	/* With a misspelt pattern, the tensors that it was meant to keep would be cast. */
	for (const char **pattern = args->keep; pattern && *pattern; pattern++)
		if (!matches_any(&c->model, *pattern))
			return complain(
				"--keep %s matches no tensor; a pattern covers the whole name, as '*norm*' does",
				*pattern);
	return EXIT_SUCCESS;
}

static int convert(struct conversion *c)
{
	const char *dir = destination_is_dir(c->args) ? c->args->operands[1] : NULL;
	int status = stage_begin(&c->stage, dir, c->model.dirs);

	if (!status)
		status = write_model(c);
	gmm_close(c->gmm);
	stage_end(&c->stage, status);
	return status ? status : report(c);
}

int cmd_convert(const struct args *args)
{
	struct conversion c = { .args = args };
	int status = prepare(&c);

	catch_signals();
	if (!status)
		status = convert(&c);
	free(c.buffer);
	json_decref(c.copied);
	model_release(&c.model);
	return status;
}
