// SPDX-License-Identifier: GPL-2.0
/* Has the library write the first inputs, into NAME/corpus/ for each harness, which must exist. */
#include <err.h>
#include <fcntl.h>
#include <limits.h>

#include <zlib.h>

#include "../lib/support.h"
#include "../lib/torch_zip.h"
#include "core/counters.h"
#include "checkpoint/safetensors/format.h"
#include "kernel.h"
#ifdef HAVE_IMAGE
#include "../graph_import/client.h"
#endif

#define LIST_OF(...) (&(struct gmm_list){ __VA_ARGS__ })
#define NAMES(...) ((const char *[]){ __VA_ARGS__ })

static struct gmm_tensor matrix(struct rig *rig, uint32_t dtype, int64_t rows, int64_t columns)
{
	struct gmm_tensor tensor;

	must(gmm_tensor_init(&tensor, patterned(rig, 256, GMM_HOST, dtype).id, dtype, 2,
			     (int64_t[]){ rows, columns }));
	return tensor;
}

static struct gmm_tensor transposed(struct gmm_tensor t)
{
	return (struct gmm_tensor){
		t.id, 0, t.dtype, 2, { t.shape[1], t.shape[0] }, { t.strides[1], t.strides[0] }
	};
}

/* The file, and its header alone. */
static void seed_file(struct rig *rig, const char *name, const struct gmm_list *list,
		      uint32_t flags)
{
	char path[PATH_MAX], file[8192];
	size_t size = sizeof(file), header;

	must(gmm_save_memory(
		rig->gmm, list,
		GMM_OPTS(gmm_save_opts, .flags = flags,
			 .metadata = NAMES("format", "pt", "note", "\"\xc3\xa9\n", NULL)),
		file, &size));
	snprintf(path, sizeof(path), "safetensors/corpus/%s", name);
	write_file(path, file, size);
	for (header = (uint8_t)file[0] | (uint8_t)file[1] << 8; file[8 + header - 1] == ' ';)
		header--;
	snprintf(path, sizeof(path), "safetensors/corpus/%s.header", name);
	write_file(path, file + 8, header);

	/* Without its checksum the header is one that another tool has rewritten. */
	header -= HEADER_SUM_SIZE;
	file[8 + header - 1] = '}';
	snprintf(path, sizeof(path), "safetensors/corpus/%s.rewritten", name);
	write_file(path, file + 8, header);
}

static void copy_file(const char *from, const char *to)
{
	size_t size;
	char *bytes = read_file(from, &size);

	write_file(to, bytes, size);
	free(bytes);
}

static void seed_checkpoints(struct rig *rig)
{
	struct gmm_tensor a = matrix(rig, GMM_F32, 4, 6), b = matrix(rig, GMM_I16, 2, 3);
	struct gmm_tensor all[] = {
		a, b, matrix(rig, GMM_F4, 2, 4), matrix(rig, GMM_F16, 0, 3), a, transposed(a)
	};
	const char **names = NAMES("a", "b", "packed", "empty", "tied", "turned");
	const char *const save = "index/model", *index = "index/model/model.safetensors.index.json";
	static const char mixed[] = "{\"weight_map\": {\"a\": \"./model.safetensors\", "
				    "\"b\": \"b.safetensors\", \"packed\": \"model.safetensors\"}}";

	seed_file(rig, "one", LIST_OF(1, all, names), GMM_SAVE_NO_CHECKSUMS);
	seed_file(rig, "plain", LIST_OF(4, all, names), 0);
	seed_file(rig, "copies", LIST_OF(6, all, names), 0);
	seed_file(rig, "view", LIST_OF(2, all + 4, names + 4), GMM_SAVE_KEEP_VIEWS);
	seed_file(rig, "views", LIST_OF(6, all, names), GMM_SAVE_KEEP_VIEWS);

	must(gmm_save(rig->gmm, save, LIST_OF(6, all, names),
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_KEEP_VIEWS, .shard_size = 12)));
	copy_file(index, "index/corpus/saved");
	must(gmm_save(rig->gmm, "index/model/b.safetensors", LIST_OF(1, &b, names + 1), NULL));
	copy_file("safetensors/corpus/views", "index/model/model.safetensors");
	write_file("index/corpus/mixed", mixed, strlen(mixed));
}

/* Takes the image out, for the harness to put back. */
static void bundle(const char *kind, const char *path)
{
	struct gmm_entry e = { .size = sizeof(e) };
	struct gmm_checkpoint *file;
	FILE *to;

	must(gmm_checkpoint_open(path, &file));
	unlink(path);
	to = fopen(path, "w");
	if (!to)
		err(1, "%s", path);
	fputs(kind, to);
	for (size_t i = 0; !gmm_checkpoint_entry(file, i, &e); i++) {
		char *bytes = malloc(e.bytes);

		must(gmm_checkpoint_read(file, i, 0, bytes, e.bytes, 0));
		if (!strcmp(e.name, "image.0")) {
			write_file("graph/image.0", bytes, e.bytes);
		} else {
			fprintf(to, BUNDLE_MARK "%s\n", e.name);
			fwrite(bytes, 1, e.bytes, to);
		}
		free(bytes);
	}
	fclose(to);
	gmm_checkpoint_close(file);
}

static void queue_work(struct rig *rig, const struct gmm_tensor *t, const struct gmm_tensor *spare)
{
	const struct gmm_tensor turned = transposed(t[1]);

	must(gmm_put(rig->stream, &t[0], (uint32_t[4]){ 1, 2, 3, 4 }));
	must(gmm_copy(rig->stream, spare, &t[0]));
	must(gmm_cast(rig->stream, &turned, spare, NULL));
	must(gmm_fill(rig->stream, &t[0], &(uint32_t){ 7 }));
}

static struct gmm_graph *capture(struct rig *rig, struct gmm_kernel *kernel)
{
	struct gmm_tensor t[] = { matrix(rig, GMM_F32, 2, 2), matrix(rig, GMM_BF16, 2, 2),
				  words(rig, 16, GMM_DEVICE), words(rig, 16, GMM_DEVICE) };
	struct gmm_tensor spare;
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream));
	must(gmm_capture_scratch(rig->stream, GMM_DEVICE, GMM_F32, 2, t->shape, &spare));
	queue_work(rig, t, &spare);
	if (kernel)
		must(gmm_launch(rig->stream, kernel, 4, &(struct idle_args){}, LIST_OF(2, t + 2)));
	must(gmm_capture_end(rig->stream, LIST_OF(kernel ? 4 : 2, t, NAMES("x", "y", "dst", "src")),
			     NULL, &graph));
	return graph;
}

static void seed_graphs(struct rig *rig)
{
	struct gmm_graph *graphs[] = { capture(rig, NULL), capture(rig, register_idle(rig->gmm)) };

	must(gmm_graph_save(graphs[0], "graph/corpus/plain", NULL));
	bundle("graph", "graph/corpus/plain");
	must(gmm_graphs_save(&(struct gmm_graphs){ 2, graphs, NAMES("a", "b") }, "graph/corpus/two",
			     NULL));
	bundle("graph", "graph/corpus/two");
}

static void seed_imported(void)
{
#ifdef HAVE_IMAGE
	struct client client;

	client_open(&client);
	must(gmm_graph_save(capture_step(&client, 1).graph, "graph/corpus/imported", NULL));
	bundle("cuda-graph", "graph/corpus/imported");
	client_close(&client);
	scratch_remove();
#endif
}

/* What the recorder never writes: the flat schema, lists, a reused id and an unescaped name. */
#define FLAT_NODE(id, parent, name, in, out)                                                      \
	"{\"name\": \"" name "\", \"id\": " #id ", \"parent\": " #parent                          \
	", \"op_schema\": \"f() -> Tensor(a)\", \"inputs\": [[[7, " #in ", 0, 4, 4, \"cpu\"]]], " \
	"\"input_shapes\": [[[4]]], \"input_types\": [\"GenericList[Tensor(float)]\"], "          \
	"\"outputs\": [[8, " #out ", 2, 6, 2, \"cuda:0\"], 1.5e3], "                              \
	"\"output_shapes\": [[6], []], \"output_types\": [\"Tensor(half)\", \"Double\"]}"

#define OBSERVER_HEADER "{\n\"schema\": \"1.1.1\", \"start_ts\": 1, \"nodes\": ["
#define OBSERVED(id, parent, rf_id, name)                                                        \
	"{\n\"id\": " #id ", \"name\": \"" name "\", \"ctrl_deps\": " #parent                    \
	",\n\"inputs\": {\"values\": [], \"shapes\": [], \"types\": []},\n"                      \
	"\"outputs\": {\"values\": [[4,4,0,2,4,\"cpu\"]], \"shapes\": [[2]], "                   \
	"\"types\": [\"Tensor(float)\"]},\n\"attrs\": [{\"name\": \"rf_id\", \"value\": " #rf_id \
	"},{\"name\": \"op_schema\", \"value\": \"f\"}]}"

static void seed_traces(struct rig *rig)
{
	/* clang-format off */
	static const char flat[] = "{\"schema\": \"1.0.1\", \"pid\": 1, \"nodes\": ["
		FLAT_NODE(3, 2, "a\\u00e9\\ud83d\\ude00", 9, 10) ", "
		FLAT_NODE(2, 1, "say \"b\"", 9, 10) ", "
		FLAT_NODE(4, 1, "c", 10, 10) "], \"finish_ts\": 5}";
	static const char forked[] = OBSERVER_HEADER
		OBSERVED(2, 1, 0, "[pytorch|profiler|execution_trace|thread]") ","
		OBSERVED(3, 2, 1, "aten::ones_like") OBSERVER_HEADER
		OBSERVED(3, 2, 1, "aten::ones_like") ","
		OBSERVED(6, 5, 3, "worker") ","
		OBSERVED(7, 6, 4, "say \"b\"") ","
		OBSERVED(6, 5, 3, "torch::autograd::AccumulateGrad") ","
		OBSERVED(5, 2, 2, "autograd::engine::evaluate_function: F") ","
		OBSERVED(9, 8, 6, "Optimizer.step#SGD.step") "], \"finish_ts\": 5},"
		OBSERVED(5, 2, 2, "worker");
	/* clang-format on */
	struct gmm_tensor spare;
	gzFile gzip;

	must(gmm_trace_start("trace/corpus/recorded"));
	spare = words(rig, 16, GMM_DEVICE);
	must(gmm_fill(rig->stream, &spare, &(uint32_t){ 7 }));
	must(gmm_stream_sync(rig->stream));
	must(gmm_free(rig->gmm, spare.id));
	must(gmm_trace_stop());

	write_file("trace/corpus/forked", forked, strlen(forked));
	write_file("trace/corpus/flat", flat, strlen(flat));
	gzip = gzopen("trace/corpus/flat.gz", "w");
	if (gzputs(gzip, flat) < 0 || gzclose(gzip) != Z_OK)
		err(1, "flat.gz");
}

/* Without CRCs, so that a changed pickle is still read. */
static void seed_torch_files(void)
{
	write_torch_legacy("torch/corpus/views", PICKLED(TORCH_VIEWS));
	write_torch_legacy("torch/corpus/objects", PICKLED(TORCH_OBJECTS));
	write_torch_zip("torch/corpus/views.zip", PICKLED(TORCH_VIEWS), true);
	write_torch_zip("torch/corpus/objects.zip", PICKLED(TORCH_OBJECTS), false);
}

/* Our own page, cut down to the lanes that this process has used. */
static void seed_counters(void)
{
	const unsigned int lanes = 4;

	for (int fd = 0; fd < 256; fd++) {
		union counter_page page;

		if (pread(fd, &page, sizeof(page), 0) != sizeof(page) ||
		    memcmp(page.header.magic, COUNTERS_MAGIC, sizeof(page.header.magic)) != 0)
			continue;
		page.header.nr_lanes = lanes;
		write_file("counters/corpus/page", &page, (1 + lanes) * sizeof(page.lanes[0]));
		return;
	}
	errx(1, "this process has no counter page");
}

int main(void)
{
	struct rig rig;

	rig_open(&rig, GMM_OPTS(gmm_opts, .device = "host"));
	seed_checkpoints(&rig);
	seed_torch_files();
	seed_graphs(&rig);
	seed_traces(&rig);
	seed_counters();
	rig_close(&rig);
	seed_imported();
	return 0;
}
