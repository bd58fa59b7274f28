// SPDX-License-Identifier: GPL-2.0
/* Recording, reading and repairing traces. */
#include <zlib.h>

#include "scenario.h"

#define TENSOR "[[7,5,0,4,4,\"cpu\"]],\"shapes\":[[4]],\"types\":[\"Tensor(float)\"]"
#define NOTHING "[],\"shapes\":[],\"types\":[]"
#define NAMED(name, id, inputs, outputs)                                                        \
	"{\"id\":" #id ",\"name\":\"" name "\", \"ctrl_deps\":1,\"inputs\":{\"values\":" inputs \
	"},\"outputs\":{\"values\":" outputs "},\"attrs\":[{\"name\":\"op_schema\","            \
	"\"type\":\"string\",\"value\":\"op() -> Tensor\"}]}"
#define NODE(...) NAMED("aten::caf\\u00e9", __VA_ARGS__)

/* Two storages have the id 5. The schema, the last name and the missing end each give a warning. */
/* clang-format off */
static const char reused[] = "{\"schema\":\"1.2.0\",\"nodes\":["
	NODE(2, NOTHING, TENSOR) "," NODE(3, TENSOR, NOTHING) ","
	NODE(4, NOTHING, TENSOR) "," NODE(5, TENSOR, NOTHING) ","
	NAMED("say \"so\"", 6, NOTHING, NOTHING) ",";
/* clang-format on */

static void write_trace(struct rig *rig)
{
	gzFile file = gzopen("in/trace.gz", "w");

	CHECK(file && gzputs(file, reused) > 0 && gzclose(file) == Z_OK);
}

static struct gmm_traced_figures figures_of(const struct gmm_trace *trace)
{
	struct gmm_traced_figures figures = { .size = sizeof(figures) };

	TRY(gmm_trace_figures(trace, GMM_TRACE_ALL_DEVICES, &figures));
	return figures;
}

SCENARIO(repairing_a_trace, .prepare = write_trace, .flags = HOST_ONLY | OPENS_ITS_OWN)
{
	struct gmm_traced_storage storage = { .size = sizeof(storage) };
	struct gmm_trace *trace;

	TRY(gmm_trace_open("in/trace.gz", NULL, &trace));
	TRY(gmm_trace_query(trace, INFO(gmm_trace_info)));
	TRY(gmm_trace_storage(trace, 1, &storage));
	CHECK(gmm_trace_warning(trace, 2) && !strcmp(storage.made_by, "aten::caf\u00e9"));
	CHECK(figures_of(trace).storages == 2 && figures_of(trace).planned_bytes);
	write_file("out/old.json", "old", 3);
	CHECK(!symlink("old.json", "out/link.json"));
	TRY_WRITING(gmm_trace_fix(trace, "out/link.json"));
	TRY_WRITING(gmm_trace_fix(trace, "out/new.json.gz"));
	DO(gmm_trace_close(trace));
}

#define STEP(name, id, parent, rf_id, outputs)                                                          \
	"{\"id\":" #id ",\"name\":\"" name "\",\"parent\":" #parent ",\"rf_id\":" #rf_id                \
	",\"op_schema\":\"\",\"inputs\":[],\"input_shapes\":[],\"input_types\":[],\"outputs\":" outputs \
	",\"output_shapes\":[[4]],\"output_types\":[\"Tensor(float)\"]},"

/* A forked process has written the first node 3. The node 10 and the root are lost. */
/* clang-format off */
static const char forked[] = "{\"schema\":\"1.0.1\",\"start_ts\":1,\"nodes\":["
	STEP("[pytorch|profiler|execution_trace|thread]", 2, 1, 0, "[]")
	STEP("worker", 3, 2, 1, "[]")
	STEP("aten::detach", 5, 4, 3, "[[6,7,0,4,4,\"cpu\"]]")
	STEP("torch::autograd::AccumulateGrad", 4, 3, 2, "[]")
	STEP("autograd::engine::evaluate_function: F", 3, 2, 1, "[]")
	STEP("Optimizer.step#SGD.step", 8, 2, 4, "[]")
	STEP("Optimizer.zero_grad#SGD.zero_grad", 11, 10, 6, "[]");
/* clang-format on */

static void write_forked(struct rig *rig)
{
	write_file("in/forked.json", forked, strlen(forked));
}

SCENARIO(repairing_a_forked_trace, .prepare = write_forked, .flags = HOST_ONLY | OPENS_ITS_OWN)
{
	struct gmm_trace_info info = { .size = sizeof(info) };
	struct gmm_trace *trace;

	TRY(gmm_trace_open("in/forked.json", NULL, &trace));
	TRY(gmm_trace_query(trace, &info));
	CHECK(info.nodes == 6 && info.added_nodes == 2);
	CHECK(figures_of(trace).resident_peak_bytes == 16);
	TRY_WRITING(gmm_trace_fix(trace, "out/fixed.json"));
	DO(gmm_trace_close(trace));
}

/* A node that cannot be recorded fails no call but the last. */
static int record(struct rig *rig, struct gmm_graph *graph)
{
	struct gmm_tensor x = words_at(0, 0, BYTES);
	int ret = gmm_trace_start("out/trace.json"), stopped;

	if (ret)
		return ret;
	ret = gmm_alloc(rig->gmm, BYTES, ON_DEVICE(gmm_alloc_opts, .label = "x"), &x.id);
	if (!ret) {
		ret = gmm_fill(rig->stream, &x, &(uint32_t){ 0 }) ?:
			      gmm_graph_launch(graph, rig->stream);
		must(gmm_free(rig->gmm, x.id));
	}
	stopped = gmm_trace_stop();
	return ret ?: stopped;
}

SCENARIO(recording_a_trace)
{
	struct gmm_tensor y = words(rig, BYTES, GMM_DEVICE);
	struct gmm_trace_info info = { .size = sizeof(info) };
	struct gmm_graph *graph;
	struct gmm_trace *trace;

	must(gmm_capture_begin(rig->stream));
	must(gmm_fill(rig->stream, &y, &(uint32_t){ 0 }));
	must(gmm_capture_end(rig->stream, LIST(NAMES("y"), y), NULL, &graph));
	TRY(record(rig, graph));

	must(gmm_trace_open("out/trace.json", NULL, &trace));
	must(gmm_trace_query(trace, &info));
	CHECK(!gmm_trace_warning(trace, 0) && figures_of(trace).storages == 2);
	/* The process, the thread, two allocations, the fill, the launch and the free. */
	CHECK(info.nodes == 7);
	gmm_trace_close(trace);
	unlink("out/trace.json");
}
