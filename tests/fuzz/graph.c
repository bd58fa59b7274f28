// SPDX-License-Identifier: GPL-2.0
/*
 * An input is a bundle, which becomes a graph file without checksums. The library loads it, and
 * "gmm graph show" reads it. Images are code, so the only one is the file "image.0".
 *
 * No file's kernel runs: a graph is launched only on a host context that knows no kernel.
 * Imported graphs are loaded on the CUDA double if that is there, and never on a real driver.
 */
#include <dlfcn.h>
#include <endian.h>

#include "../../tools/gmm/cli.h"
#include "fuzz.h"
#include "kernel.h"

#define PATH "graph"

static struct gmm *bare, *host, *gpu;
static struct gmm_stream *stream;
static struct bytes image;

static void add_blob(json_t *header, FILE *data, const char *name, size_t length, struct bytes blob)
{
	const json_int_t at = ftell(data), size = blob.size;

	if (!json_object_getn(header, name, length) &&
	    !json_object_setn_new(header, name, length,
				  json_pack("{s:s, s:[I], s:[II]}", "dtype", "U8", "shape", size,
					    "data_offsets", at, at + size)))
		fwrite(blob.at, 1, blob.size, data);
}

static const char *next_mark(const char *at, const char *end)
{
	return memmem(at, end - at, BUNDLE_MARK, strlen(BUNDLE_MARK)) ?: end;
}

static void write_bundle(const char *at, const char *end, bool imported)
{
	json_t *header = json_pack("{s:{s:s}}", "__metadata__", "gmm.kind",
				   imported ? "cuda-graph" : "graph");
	struct bytes data, file;
	FILE *to = open_memstream(&data.at, &data.size);
	char *text;

	if (image.at)
		add_blob(header, to, "image.0", strlen("image.0"), image);
	for (at = next_mark(at, end); at < end;) {
		const char *name = at + strlen(BUNDLE_MARK), *body = memchr(name, '\n', end - name);

		if (!body)
			break;
		at = next_mark(body + 1, end);
		if (!memmem(name, body - name, "image.", strlen("image.")))
			add_blob(header, to, name, body - name,
				 (struct bytes){ (char *)body + 1, at - body - 1 });
	}
	CHECK(!fclose(to));

	text = json_dumps(header, JSON_COMPACT);
	to = open_memstream(&file.at, &file.size);
	fwrite(&(uint64_t){ htole64(strlen(text)) }, sizeof(uint64_t), 1, to);
	fputs(text, to);
	fwrite(data.at, 1, data.size, to);
	CHECK(!fclose(to));
	put_file(PATH, file.at, file.size);
	free(file.at);
	free(data.at);
	free(text);
	json_decref(header);
}

/* The bytes that a small tensor spans, or else more than DATA_MAX. */
static uint64_t span_of(const struct gmm_tensor *t)
{
	uint64_t elements = 1;

	if (!gmm_tensor_count(t))
		return 0;
	for (uint32_t i = 0; i < t->ndim; i++)
		elements += (t->shape[i] - 1) * t->strides[i];
	return elements > DATA_MAX ? UINT64_MAX : (elements * gmm_dtype_bits(t->dtype) + 7) / 8;
}

/* Adopted from malloc(), so that the sanitizer sees an operation that strays. */
static void launch(struct gmm_graph *graph, size_t count)
{
	struct gmm_binding b = { .size = sizeof(b) };
	void *memory[16] = {};
	gmm_id ids[16] = {};

	for (size_t i = 0; i < count && i < ARRAY_SIZE(ids); i++) {
		uint64_t span;

		CHECK(!gmm_graph_binding(graph, i, &b));
		span = span_of(&b.tensor);
		if (b.role == GMM_ROLE_SCRATCH || span > DATA_MAX)
			continue;
		if (span && b.place == GMM_HOST) {
			memory[i] = calloc(span, 1);
			CHECK(!gmm_adopt(bare, memory[i], span, NULL, &ids[i]));
		} else {
			CHECK(!gmm_alloc(bare, span, GMM_OPTS(gmm_alloc_opts, .place = b.place),
					 &ids[i]));
		}
		b.tensor.id = ids[i];
		refused(gmm_graph_bind(graph, &(struct gmm_list){ 1, &b.tensor, &b.name }, NULL));
	}
	refused(gmm_graph_launch(graph, stream));
	CHECK(!gmm_stream_sync(stream));
	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		CHECK(!ids[i] || !gmm_free(bare, ids[i]));
		free(memory[i]);
	}
}

static bool load(struct gmm *gmm)
{
	struct gmm_graph_info info = { .size = sizeof(info) };
	struct gmm_graphs *graphs;

	if (refused(gmm_graphs_load(gmm, PATH, NULL, &graphs)))
		return false;
	for (size_t i = 0; i < graphs->count; i++) {
		CHECK(!gmm_graph_query(graphs->graphs[i], &info));
		if (gmm == bare && info.scratch_bytes <= DATA_MAX)
			launch(graphs->graphs[i], info.bindings);
	}
	gmm_graphs_release(graphs);
	return true;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);

	image = get_file("image.0");
	bare = open_context("host");
	host = open_context("host");
	register_idle(host);
	CHECK(!gmm_stream_create(bare, NULL, &stream));
	if (image.at) {
		CHECK(driver && dlsym(driver, "cuda_double_stats"));
		gpu = open_context("cuda");
	}
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const bool imported = size && *data == 'c';
	struct args args = { (char *[]){ PATH, NULL }, .json = size % 3 == 1,
			     .dot = size % 3 == 2 };

	write_bundle((const char *)data, (const char *)data + size, imported);
	if (imported)
		load(gpu ?: host);
	else if (!load(bare))
		load(host);
	cmd_graph_show(&args);
	return 0;
}
