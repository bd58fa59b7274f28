// SPDX-License-Identifier: GPL-2.0
#include <libgen.h>
#include <limits.h>
#include <stdio.h>

#include "client.h"

extern const char import_kernels_image[];
const char *__asan_default_options(void);

/* The recorder comes before it. */
const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

static const char *beside_us(const char *name)
{
	static char path[PATH_MAX];
	char self[PATH_MAX / 2] = "";

	if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0)
		err(1, "/proc/self/exe");
	snprintf(path, sizeof(path), "%s/%s", dirname(self), name);
	return path;
}

static void __attribute__((constructor)) preload_the_recorder(int argc, char **argv)
{
	const char *preloaded = getenv("LD_PRELOAD");

	if (preloaded && strstr(preloaded, "libgmm_record.so"))
		return;
	/* It is found where libgmm is. A path could have spaces, at which this is split. */
	setenv("LD_PRELOAD", "libgmm_record.so", 1);
	execv("/proc/self/exe", argv);
	err(1, "exec");
}

int run_loader(const char *setting, const char *graphs, const char *weights, const char *out)
{
	const char *program = beside_us("loader");
	pid_t child = fork();
	int status;

	if (!child) {
		unsetenv("LD_PRELOAD");
		if (setting)
			double_setting(setting);
		execl(program, program, graphs, weights, out, NULL);
		_exit(127);
	}
	return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

struct gmm_tensor in_arena(struct client *c, size_t bytes, const char *label, uint32_t flags)
{
	struct gmm_tensor tensor = words_at(0, 0, bytes);

	must(gmm_alloc(c->rig.gmm, bytes,
		       GMM_OPTS(gmm_alloc_opts, .label = label, .place = GMM_DEVICE, .flags = flags,
				.arena = c->arena),
		       &tensor.id));
	return tensor;
}

CUdeviceptr pointer(struct client *c, struct gmm_tensor tensor)
{
	return (uintptr_t)address(&c->rig, tensor.id) + tensor.offset;
}

static void load_code(struct client *c)
{
	int major;

	CU(cuDevicePrimaryCtxRetain(&c->context, 0));
	CU(cuCtxPushCurrent(c->context));
	CU(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
	c->programmatic = major >= 9;
	CU(cuStreamCreate(&c->stream, CU_STREAM_NON_BLOCKING));
	CU(cuModuleLoadData(&c->module, import_kernels_image));
	CU(cuModuleGetFunction(&c->weigh, c->module, "import_weigh"));
	CU(cuModuleGetFunction(&c->count, c->module, "import_count"));
	CU(cuFuncSetAttribute(c->weigh, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
			      SHARED_BYTES));
	CU(cuLibraryLoadData(&c->library, import_kernels_image, NULL, NULL, 0, NULL, NULL, 0));
	CU(cuLibraryGetKernel(&c->finish, c->library, "import_finish"));
}

static void load_weights(struct client *c)
{
	struct gmm_tensor w = patterned(&c->rig, ROW, GMM_HOST, WEIGHT_PATTERN);
	struct gmm_list *model;

	must(gmm_save(c->rig.gmm, scratch("weights"),
		      &(struct gmm_list){ 1, &w, (const char *[]){ "w" } },
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC)));
	must(gmm_load(c->rig.gmm, scratch("weights"),
		      GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE, .arena = c->arena), &model));
	c->w = model->tensors[0];
	model->tensors[0].id = 0;
	gmm_list_release(model);
}

void client_open(struct client *c)
{
	uint32_t bias[WIDTH];

	rig_open(&c->rig, GMM_OPTS(gmm_opts, .device = "cuda"));
	load_code(c);
	must(gmm_arena_create(c->rig.gmm, NULL, &c->arena));
	load_weights(c);
	c->bias = in_arena(c, ROW, "bias", 0);
	c->table = in_arena(c, sizeof(CUdeviceptr), "table", 0);
	c->steps = in_arena(c, sizeof(uint32_t), "steps", 0);
	c->work = in_arena(c, ROW * 2 * MAX_BATCH, "workspace", GMM_ALLOC_SCRATCH);
	pattern_set(bias, sizeof(bias), BIAS_PATTERN);
	upload(&c->rig, &c->bias, bias);
	upload(&c->rig, &c->table, &(CUdeviceptr){ pointer(c, c->bias) });
	upload(&c->rig, &c->steps, &(uint32_t){ FIRST_STEP });
}

void client_close(struct client *c)
{
	rig_close(&c->rig);
	CU(cuLibraryUnload(c->library));
	CU(cuModuleUnload(c->module));
	CU(cuStreamDestroy(c->stream));
	CU(cuCtxPopCurrent(&c->context));
	CU(cuDevicePrimaryCtxRelease(0));
}

void begin_capture(struct client *c)
{
	CU(cuStreamBeginCapture(c->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
}

CUgraph end_capture(struct client *c)
{
	CUgraph graph;

	CU(cuStreamEndCapture(c->stream, &graph));
	return graph;
}

int import(struct client *c, const struct gmm_list *bindings, const struct gmm_import_opts *opts,
	   struct gmm_graph **out)
{
	CUgraph graph = end_capture(c);
	int ret = gmm_graph_import(c->rig.gmm, graph, bindings, opts, out);

	CU(cuGraphDestroy(graph));
	return ret;
}

void queue_count(struct client *c, CUdeviceptr steps, uint64_t unused)
{
	CU(cuLaunchKernel(c->count, 1, 1, 1, 1, 1, 1, 0, c->stream, (void *[]){ &steps, &unused },
			  NULL));
}

static void queue_weigh(struct client *c, unsigned int batch, CUdeviceptr work, CUdeviceptr x)
{
	CUlaunchAttribute priority = { CU_LAUNCH_ATTRIBUTE_PRIORITY, .value.priority = PRIORITY };
	const CUlaunchConfig config = { batch,	      1,	 1,	    WIDTH, 1, 1,
					SHARED_BYTES, c->stream, &priority, 1 };
	struct weights w;

	memset(&w, 0, sizeof(w));
	w.shift = 1;
	w.each = (void *)(uintptr_t)pointer(c, c->w);
	CU(cuLaunchKernelEx(&config, c->weigh, (void *[]){ &work, &x, &w }, NULL));
}

static void queue_finish(struct client *c, unsigned int batch, CUdeviceptr y)
{
	CUlaunchAttribute early = { CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
				    .value.programmaticStreamSerializationAllowed = 1 };
	const CUlaunchConfig config = { batch, 1, 1,	     WIDTH,  1,
					1,     0, c->stream, &early, c->programmatic };
	struct finish_args args = { (void *)(uintptr_t)y, address(&c->rig, c->work.id),
				    address(&c->rig, c->table.id), address(&c->rig, c->steps.id) };
	void *extra[] = { CU_LAUNCH_PARAM_BUFFER_POINTER, &args, CU_LAUNCH_PARAM_BUFFER_SIZE,
			  &(size_t){ sizeof(args) }, CU_LAUNCH_PARAM_END };

	CU(cuLaunchKernelEx(&config, (CUfunction)c->finish, NULL, extra));
}

struct step queue_step(struct client *c, unsigned int batch)
{
	const size_t bytes = batch * ROW;
	struct step step = { bytes,
			     { patterned(&c->rig, bytes, GMM_HOST, 1), in_arena(c, bytes, "y", 0),
			       words(&c->rig, bytes, GMM_HOST), c->w, c->steps } };
	CUdeviceptr work = pointer(c, c->work), x = work + MAX_BATCH * ROW;
	CUdeviceptr y = pointer(c, step.tensors[Y]);

	must(gmm_stream_sync(c->rig.stream));
	begin_capture(c);
	CU(cuMemsetD32Async(work, 0, bytes / sizeof(uint32_t), c->stream));
	CU(cuMemcpyHtoDAsync(x, address(&c->rig, step.tensors[X].id), bytes, c->stream));
	queue_weigh(c, batch, work, x);
	queue_finish(c, batch, y);
	queue_count(c, pointer(c, c->steps), 0);
	CU(cuMemcpyDtoHAsync(address(&c->rig, step.tensors[OUT].id), y, bytes, c->stream));
	return step;
}

int import_step(struct client *c, CUgraph graph, struct step *step)
{
	static const char *const names[] = { "x", "y", "out", "w", "steps" };
	static const uint32_t roles[] = { GMM_ROLE_AUTO, GMM_ROLE_OUTPUT, GMM_ROLE_AUTO,
					  GMM_ROLE_WEIGHT, GMM_ROLE_AUTO };

	return gmm_graph_import(c->rig.gmm, graph,
				&(struct gmm_list){ NR_BINDINGS, step->tensors, names },
				GMM_OPTS(gmm_import_opts, .roles = roles), &step->graph);
}

struct step capture_step(struct client *c, unsigned int batch)
{
	struct step step = queue_step(c, batch);
	CUgraph graph = end_capture(c);

	must(import_step(c, graph, &step));
	CU(cuGraphDestroy(graph));
	return step;
}

bool is_result(struct rig *rig, const struct gmm_tensor *y, uint32_t x, uint32_t steps)
{
	uint32_t got[MAX_BATCH * WIDTH];

	download(rig, y, got);
	for (int64_t i = 0; i < y->shape[0]; i++)
		if (got[i] != 2 * pattern_word(x, i) * pattern_word(WEIGHT_PATTERN, i % WIDTH) +
				      pattern_word(BIAS_PATTERN, i % WIDTH) + FIRST_STEP + steps)
			return false;
	return true;
}
