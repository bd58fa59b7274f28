// SPDX-License-Identifier: MIT
/*
 * Records and runs the test in a file of imported graphs. It has, for each graph, its inputs and
 * the outputs of one launch. Each launch starts from the file's contents and from zeroed outputs.
 */
#include <string.h>

#include "alloc/alloc.h"
#include "graph/file/encode.h"
#include "graph/file/loader.h"
#include "pool/reclaim.h"
#include "stream/stream.h"
#include "tensor/ops.h"

static bool is_test_input(const struct binding *binding)
{
	return is_external(binding) && binding->role != GMM_ROLE_WEIGHT && binding->extent;
}

static bool is_test_output(const struct binding *binding)
{
	return binding->role == GMM_ROLE_OUTPUT && binding->extent;
}

/* Zeroes bytes in either place, in the order of @stream. */
static int queue_zeroes(struct gmm_stream *stream, const struct gmm_tensor *bytes)
{
	enum gmm_place place;
	void *addr;
	int ret = id_place(stream->gmm, bytes->id, &place);

	if (ret || place == GMM_DEVICE)
		return ret ? ret : loader_fill_zeroes(stream, bytes);
	ret = gmm_stream_sync(stream) ?: gmm_address(stream->gmm, bytes->id, &addr);
	if (ret)
		return ret;
	memset((char *)addr + bytes->offset, 0, bytes->shape[0]);
	return gmm_touch(stream->gmm, bytes->id);
}

static int launch(struct gmm_graph *graph, struct gmm_stream *stream)
{
	bool any = false;
	int ret = 0;

	for (size_t i = 0; i < graph->nr_named && !ret; i++) {
		const struct gmm_tensor slot = slot_bytes(graph, i);

		if (!is_test_output(&graph->bindings[i]))
			continue;
		any = true;
		ret = queue_zeroes(stream, &slot);
	}
	if (!ret && !any)
		ret = fail(-EINVAL, "a test compares outputs, and no binding has that role");
	return ret ? ret : gmm_graph_launch(graph, stream);
}

/* Queues a copy of some bytes into new host storage, which is added to @temporaries. */
static int copy_to_host(struct gmm_stream *stream, const struct gmm_tensor *bytes,
			id_vec *temporaries, struct gmm_tensor *copy)
{
	int ret = vec_reserve(temporaries, temporaries->count + 1);

	*copy = bytes_at(0, 0, bytes->shape[0]);
	if (!ret)
		ret = alloc_storage(stream->gmm, bytes->shape[0],
				    GMM_OPTS(gmm_alloc_opts, .label = "a graph file's test",
					     .flags = ALLOC_STAGING),
				    &copy->id);
	if (ret)
		return ret;
	temporaries->at[temporaries->count++] = copy->id;
	return gmm_copy(stream, copy, bytes);
}

struct backup {
	struct gmm_tensor original, copy;
};

struct test_recorder {
	struct gmm_stream *stream;
	blob_vec *blobs;
	id_vec *temporaries;
	VEC(struct backup) backups;
};

static int back_up(struct test_recorder *r, struct blob *blob)
{
	struct backup backup = { bytes_at(blob->id, blob->offset, blob->size) };
	int ret = copy_to_host(r->stream, &backup.original, r->temporaries, &backup.copy);

	blob->id = backup.copy.id;
	blob->offset = 0;
	return ret ? ret : vec_push(&r->backups, backup);
}

static int add_restores(const struct test_recorder *r, struct job *job)
{
	int ret = 0;

	for (size_t i = 0; i < r->backups.count && !ret; i++) {
		const struct gmm_tensor pair[] = { r->backups.at[i].original,
						   r->backups.at[i].copy };
		struct op *op = NULL;

		ret = tensor_op_create(&(struct op_request){ OP_COPY, pair, 2 }, &op);
		if (!ret)
			ret = job_add(job, op, NULL);
		op_free(op);
	}
	return ret ? ret : with_device_reclaim(r->stream->gmm, job_seal(job));
}

static int submit_restores(struct gmm_stream *stream, struct job *restores,
			   struct submission *submission)
{
	int ret = with_lock(&stream->lock, stream_submit_as(stream, restores, submission));

	return ret ? ret : gmm_stream_sync(stream);
}

static int add_slots(struct test_recorder *r, const struct gmm_graph *graph, size_t index,
		     bool outputs)
{
	int ret = 0;

	for (size_t i = 0; i < graph->nr_named && !ret; i++) {
		struct gmm_tensor slot = slot_bytes(graph, i), bytes = slot;

		if (!(outputs ? is_test_output : is_test_input)(&graph->bindings[i]))
			continue;
		if (outputs)
			ret = copy_to_host(r->stream, &slot, r->temporaries, &bytes);
		if (!ret)
			ret = encode_add_blob(r->blobs,
					      (struct blob){ .id = bytes.id,
							     .offset = bytes.offset,
							     .size = bytes.shape[0] },
					      blob_name(TEST_NAME, index, i));
	}
	return ret;
}

/* Prepares the restores first, so that running out of memory cannot leave the state changed. */
static int record_launch(struct test_recorder *r, const struct gmm_graphs *graphs, size_t g)
{
	struct submission *submission = calloc(1, sizeof(*submission));
	struct saved_error error = {};
	struct job *restores = NULL;
	int ret =
		submission ? job_create(r->stream->gmm, r->stream->queue, &restores) : no_memory();

	if (!ret)
		ret = add_restores(r, restores);
	if (ret) {
		job_put(restores);
		free(submission);
		return ret;
	}

	ret = launch(graphs->graphs[g], r->stream) ?: add_slots(r, graphs->graphs[g], g, true);
	error_save(&error, ret ? fail_in(ret, "graph \"%s\"", graphs->names[g]) : 0);
	error_save(&error, submit_restores(r->stream, restores, submission));
	job_put(restores);
	return error_restore(&error);
}

int encode_selftest(const struct gmm_graphs *graphs, blob_vec *blobs, id_vec *temporaries)
{
	struct test_recorder r = { .blobs = blobs, .temporaries = temporaries };
	int ret = gmm_stream_create(graphs->graphs[0]->gmm, NULL, &r.stream);

	/* One graph's input may be another's scratch, so all are copied before any launch. */
	for (size_t g = 0; g < graphs->count && !ret; g++)
		ret = add_slots(&r, graphs->graphs[g], g, false);
	for (size_t i = 0; i < blobs->count && !ret; i++)
		ret = back_up(&r, &blobs->at[i]);

	for (size_t g = 0; g < graphs->count && !ret; g++)
		ret = record_launch(&r, graphs, g);
	gmm_stream_destroy(r.stream);
	free(r.backups.at);
	return ret;
}

static int compare_bytes(const struct binding *binding, const struct blob_data *recorded,
			 const char *got)
{
	size_t at = 0;

	if (recorded->size != binding->extent)
		return fail(-EBADMSG, "its test has another size for \"%s\"", binding->name);
	if (!memcmp(recorded->bytes, got, recorded->size))
		return 0;
	while (recorded->bytes[at] == got[at])
		at++;
	return fail(
		-EILSEQ,
		"it fails its test: output \"%s\" differs from byte %zu on. Either the weights "
		"differ, or it needs data that the file lacks, or it is not deterministic; capture it again",
		binding->name, at);
}

static int check_output(const struct graph_loader *l, const struct gmm_graph *graph,
			const char *blob, size_t index, struct gmm_stream *stream)
{
	struct gmm_tensor slot = slot_bytes(graph, index), copy;
	struct blob_data recorded = {};
	id_vec temporaries = {};
	void *got;
	int ret = copy_to_host(stream, &slot, &temporaries, &copy);

	if (!ret)
		ret = gmm_stream_sync(stream) ?: gmm_address(l->gmm, copy.id, &got);
	if (!ret)
		ret = graph_file_read_blob(&l->file, blob, &recorded);
	if (!ret)
		ret = compare_bytes(&graph->bindings[index], &recorded, got);
	free(recorded.bytes);
	import_free_ids(l->gmm, &temporaries);
	return ret;
}

int loader_run_selftest(const struct graph_loader *l, struct gmm_graph *graph, size_t index,
			struct gmm_stream *stream)
{
	int ret = 0;

	for (size_t i = 0; i < graph->nr_named && !ret; i++) {
		struct gmm_tensor slot = slot_bytes(graph, i);
		const char *name = blob_name(TEST_NAME, index, i);

		if (is_test_input(&graph->bindings[i]))
			ret = gmm_checkpoint_load_into(l->gmm, l->file.checkpoint,
						       &(struct gmm_list){ 1, &slot, &name }, NULL);
		if (ret == -EINVAL || ret == -ENOENT)
			ret = -EBADMSG;
	}
	if (!ret)
		ret = launch(graph, stream);
	for (size_t i = 0; i < graph->nr_named && !ret; i++)
		if (is_test_output(&graph->bindings[i]))
			ret = check_output(l, graph, blob_name(TEST_NAME, index, i), i, stream);
	return ret;
}
