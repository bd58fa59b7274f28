// SPDX-License-Identifier: GPL-2.0
/* One job that makes every kind of driver call, run once for each call with that one failing. */
#include "driver.h"
#include "fixture.h"

NEEDS_DOUBLE

#define BYTES 256
#define ADOPTED (MIB / 8)

/* What the application owns. It holds the context too, so that a leak stays to be counted. */
struct app_state {
	char *buffer;
	void *custream, *device;
	struct gmm_list *loaded;
};

#define TRY(call)                    \
	do {                         \
		int ret_ = (call);   \
                                     \
		if (ret_)            \
			return ret_; \
	} while (0)

static int alloc_on(struct gmm *gmm, struct gmm_stream *stream, struct gmm_tensor *out)
{
	*out = words_at(0, 0, BYTES);
	return gmm_alloc(gmm, BYTES,
			 GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .stream = stream), &out->id);
}

static int adopt(struct gmm *gmm, void *addr, size_t size, struct gmm_tensor *out)
{
	*out = words_at(0, 0, BYTES);
	return gmm_adopt(gmm, addr, size, NULL, &out->id);
}

/* Moves each word by itself, so that the list is too long for a kernel's arguments. */
static int cast_words(struct gmm_stream *stream, struct gmm_tensor dst, struct gmm_tensor src)
{
	struct gmm_tensor to[BYTES / 4], from[BYTES / 4];

	for (size_t i = 0; i < ARRAY_SIZE(to); i++) {
		to[i] = words_at(dst.id, 4 * i, 4);
		from[i] = words_at(src.id, 4 * i, 4);
	}
	return gmm_cast_list(stream, &(struct gmm_list){ ARRAY_SIZE(to), to },
			     &(struct gmm_list){ ARRAY_SIZE(from), from }, NULL);
}

/* Passes the pattern at the buffer's start along, until it reaches the buffer's second half. */
static int relay(struct gmm *gmm, struct app_state *app)
{
	struct gmm_tensor in, out, foreign, first, second, third;
	struct gmm_kernel_def def = axpy_def();
	struct gmm_stream *ours, *theirs;
	struct gmm_kernel *axpy;
	struct gmm_graph *graph;
	struct gmm_event event;

	TRY(gmm_kernel_register(gmm, &def, &axpy));
	TRY(gmm_stream_create(gmm, NULL, &ours));
	TRY(gmm_stream_adopt(gmm, app->custream, &theirs));
	TRY(adopt(gmm, app->buffer, BYTES, &in));
	TRY(adopt(gmm, app->buffer + ADOPTED, ADOPTED, &out));
	TRY(adopt(gmm, app->device, BYTES, &foreign));

	TRY(alloc_on(gmm, theirs, &first));
	TRY(gmm_copy(theirs, &first, &in));
	TRY(gmm_copy(theirs, &foreign, &first));
	TRY(gmm_event_record(theirs, &event));
	TRY(gmm_free(gmm, first.id));
	TRY(alloc_on(gmm, theirs, &second));
	TRY(gmm_fill(ours, &second, &(uint32_t){ 0 }));
	TRY(gmm_stream_wait(ours, &event));
	TRY(gmm_launch(ours, axpy, BYTES / 4, &(struct axpy_args){ .a = 1 },
		       LIST(NULL, second, foreign)));
	TRY(alloc_on(gmm, ours, &third));
	TRY(cast_words(ours, third, second));

	TRY(gmm_save(gmm, scratch("a"), LIST(NAMES("t"), third), NULL));
	TRY(gmm_load(gmm, scratch("a"), GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE),
		     &app->loaded));
	TRY(gmm_pool_trim(gmm, GMM_HOST, 0));

	TRY(gmm_capture_begin(ours));
	TRY(gmm_fill(ours, &second, &(uint32_t){ 0 }));
	TRY(gmm_copy(ours, &in, app->loaded->tensors));
	TRY(gmm_copy(ours, &third, &in));
	TRY(cast_words(ours, second, third));
	TRY(gmm_copy(ours, &out, &second));
	TRY(gmm_capture_end(ours,
			    LIST(NAMES("t", "in", "second", "third", "out"),
				 app->loaded->tensors[0], in, second, third, out),
			    NULL, &graph));
	TRY(gmm_graph_launch(graph, ours));
	TRY(gmm_stream_sync(ours));
	return gmm_stream_destroy(theirs);
}

static int run(struct app_state *app, char message[static 256])
{
	struct gmm *gmm = NULL;
	int ret;

	pattern_set(app->buffer, BYTES, 1);
	memset(app->buffer + ADOPTED, 0, BYTES);
	app->loaded = NULL;
	ret = gmm_open(GMM_OPTS(gmm_opts, .device = "cuda", .threads = 1), &gmm);
	if (!ret)
		ret = relay(gmm, app);
	snprintf(message, 256, "%s", gmm_last_error());
	gmm_list_release(app->loaded);
	gmm_close(gmm);
	return ret;
}

static bool same_resources(struct cuda_double_stats a, struct cuda_double_stats b)
{
	return a.registrations == b.registrations && a.allocations == b.allocations &&
	       a.objects == b.objects && a.context_refs == b.context_refs &&
	       a.mappings == b.mappings && a.reservations == b.reservations &&
	       a.handles == b.handles && a.device_bytes == b.device_bytes;
}

static bool thread_state_is_restored(void)
{
	int mode = CU_CAPTURE_GLOBAL;
	void *context;

	CU(cuCtxGetCurrent, &context);
	CU(cuThreadExchangeStreamCaptureMode, &mode);
	return !context && mode == CU_CAPTURE_GLOBAL;
}

static void fail_each_call(struct __test_metadata *_metadata, struct app_state *app, int result)
{
	typeof(cuda_double_fail_nth) *fail_nth = driver_symbol("cuda_double_fail_nth");
	typeof(cuda_double_failed) *failed = driver_symbol("cuda_double_failed");
	const struct cuda_double_stats before = double_stats();
	unsigned int errors = 0, n = 0;
	const char *call;

	do {
		char message[256];
		int ret;

		fail_nth(++n, result);
		ret = run(app, message);
		call = failed();
		fail_nth(0, 0);

		errors += !!ret;
		ASSERT_TRUE(ret ? call && (ret == -EIO || ret == -ENOMEM || ret == -ENODEV) :
				  pattern_is(app->buffer + ADOPTED, BYTES, 1))
		TH_LOG("after call %u, %s: %d, %s", n, call, ret, message);
		ASSERT_TRUE(same_resources(before, double_stats()))
		TH_LOG("a leak after call %u, %s", n, call);
		ASSERT_TRUE(thread_state_is_restored()) TH_LOG("after call %u, %s", n, call);
	} while (call);
	TH_LOG("%u calls failed in turn, and %u of them stopped the job", n - 1, errors);
	EXPECT_LT(100, errors);
}

static void check(struct __test_metadata *_metadata, int result)
{
	struct app_state app = { map(NULL, 2 * ADOPTED) };
	struct gmm *gmm;
	void *context;

	OK(gmm_open(ON_CUDA, &gmm));
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	gmm_close(gmm);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuStreamCreate, &app.custream, CU_NON_BLOCKING);
	CU(cuMemAlloc_v2, &app.device, BYTES);
	CU(cuCtxPopCurrent_v2, &context);

	fail_each_call(_metadata, &app, result);

	CU(cuCtxPushCurrent_v2, context);
	CU(cuMemFree_v2, app.device);
	CU(cuStreamDestroy_v2, app.custream);
	CU(cuDevicePrimaryCtxRelease_v2, 0);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

/* The harness gives a test without a fixture no more than its default time. */
FIXTURE(failure){};
FIXTURE_SETUP(failure)
{
}
FIXTURE_TEARDOWN(failure)
{
}

TEST_F_TIMEOUT(failure, an_unknown_error_returns_an_error_or_the_right_bytes, 600)
{
	check(_metadata, CU_UNKNOWN);
}

TEST_F_TIMEOUT(failure, running_out_of_memory_returns_an_error_or_the_right_bytes, 600)
{
	check(_metadata, CU_OUT_OF_MEMORY);
}

TEST_HARNESS_MAIN
