// SPDX-License-Identifier: GPL-2.0
/* Recorded traces, as jansson reads them. */
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include <jansson.h>

#include "fixture.h"

RIG_FIXTURE(record, NULL);

#define PATH scratch("trace.json")
#define EXPECT_JSON(json, ...)                                         \
	do {                                                           \
		char want[512], *got = json_dumps(json, JSON_COMPACT); \
                                                                       \
		snprintf(want, sizeof(want), __VA_ARGS__);             \
		EXPECT_STREQ(want, got ?: "nothing");                  \
		free(got);                                             \
	} while (0)

static json_t *node_at(json_t *trace, size_t index)
{
	return json_array_get(json_object_get(trace, "nodes"), index);
}

static const char *name_of(json_t *node)
{
	return json_string_value(json_object_get(node, "name"));
}

static json_t *column(json_t *node, const char *side, const char *key)
{
	return json_object_get(json_object_get(node, side), key);
}

/* Returns the first node with this name. */
static json_t *named(json_t *trace, const char *name)
{
	json_t *node;

	for (size_t i = 0; (node = node_at(trace, i)); i++)
		if (!strcmp(name_of(node), name))
			break;
	return node;
}

static json_t *stop(void)
{
	must(gmm_trace_stop());
	return json_load_file(PATH, 0, NULL);
}

/* The names of a whole trace's calls, without "gmm::". */
static const char *calls(const char *path)
{
	json_t *trace = json_load_file(path, 0, NULL), *node;
	static char text[512];
	size_t length = 0;

	if (!trace)
		return "not JSON";
	*text = 0;
	for (size_t i = 0; (node = node_at(trace, i)); i++)
		if (*name_of(node) != '[' && length < sizeof(text))
			length += snprintf(text + length, sizeof(text) - length, "%s%s",
					   length ? " " : "", name_of(node) + strlen("gmm::"));
	json_decref(trace);
	return text;
}

static const char *device_name(const struct rig *rig)
{
	return rig->gpu ? "cuda:0" : "cpu";
}

static void alloc_and_free(struct gmm *gmm)
{
	gmm_id id;

	must(gmm_alloc(gmm, 100, NULL, &id));
	must(gmm_free(gmm, id));
}

TEST_F(record, every_call_that_succeeds_is_a_node)
{
	struct gmm_tensor host, dev, view;
	uint32_t bytes[64] = {};
	json_t *trace, *fill;

	OK(gmm_trace_start(PATH));
	host = adopted(RIG, bytes, sizeof(bytes), 0);
	dev = words(RIG, sizeof(bytes), GMM_DEVICE);
	view = words_at(dev.id, 16, 40);
	OK(gmm_copy(STREAM, &dev, &host));
	OK(gmm_fill(STREAM, &view, &(uint32_t){ 7 }));
	EXPECT_EQ(-EINVAL, gmm_copy(STREAM, &view, &host));
	OK(launch_axpy(RIG, view, 2, words_at(dev.id, 128, 40)));
	OK(gmm_free(GMM, host.id));
	OK(gmm_free(GMM, dev.id));
	EXPECT_EQ(-ESTALE, gmm_free(GMM, dev.id));
	trace = stop();

	EXPECT_STREQ("adopt alloc copy fill kernel::axpy free free", calls(PATH));
	EXPECT_JSON(column(named(trace, "gmm::alloc"), "outputs", "values"),
		    "[[%" PRIu64 ",%" PRIu64 ",0,256,1,\"%s\"]]", dev.id, dev.id, device_name(RIG));
	EXPECT_JSON(column(named(trace, "gmm::free"), "inputs", "values"),
		    "[[%" PRIu64 ",%" PRIu64 ",0,256,1,\"cpu\"]]", host.id, host.id);
	EXPECT_JSON(column(named(trace, "gmm::copy"), "inputs", "shapes"), "[[64],[64]]");
	EXPECT_JSON(column(named(trace, "gmm::copy"), "outputs", "types"),
		    "[\"Tensor(unsigned int)\"]");
	fill = named(trace, "gmm::fill");
	EXPECT_JSON(column(fill, "outputs", "values"), "[[%" PRIu64 ",%" PRIu64 ",4,10,4,\"%s\"]]",
		    dev.id, dev.id, device_name(RIG));
	EXPECT_TRUE(json_equal(json_object_get(fill, "inputs"), json_object_get(fill, "outputs")));
	json_decref(trace);
}

TEST_F(record, a_capture_is_recorded_when_it_is_launched)
{
	struct gmm_tensor x = words(RIG, 64, GMM_DEVICE), y = words(RIG, 32, GMM_DEVICE), tmp;
	struct gmm_tensor half = words_at(x.id, 0, 32);
	struct gmm_graph *graph;
	json_t *trace, *launch;

	OK(gmm_trace_start(PATH));
	OK(gmm_capture_begin(STREAM));
	OK(gmm_capture_scratch(STREAM, GMM_DEVICE, GMM_U32, 1, &(int64_t){ 8 }, &tmp));
	OK(gmm_copy(STREAM, &tmp, &half));
	OK(gmm_copy(STREAM, &y, &tmp));
	OK(gmm_capture_end(STREAM, LIST(NAMES("x", "y"), x, y), NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	OK(gmm_graph_launch(graph, STREAM));
	trace = stop();

	EXPECT_STREQ("alloc alloc alloc graph_launch graph_launch", calls(PATH));
	launch = named(trace, "gmm::graph_launch");
	EXPECT_JSON(column(launch, "inputs", "shapes"), "[[16],[8],[32]]");
	EXPECT_JSON(column(launch, "outputs", "shapes"), "[[8],[32]]");
	json_decref(trace);
}

TEST_F(record, an_adoption_inside_owned_storage_is_a_view)
{
	struct gmm_tensor parent = words(RIG, 1024, GMM_HOST);
	struct gmm_tensor child = adopted(RIG, (char *)address(RIG, parent.id) + 512, 64, 0);
	json_t *trace;

	OK(gmm_trace_start(PATH));
	OK(gmm_put(STREAM, &child, (char[64]){}));
	OK(gmm_free(GMM, child.id));
	trace = stop();
	EXPECT_STREQ("alloc adopt put", calls(PATH));
	EXPECT_JSON(column(named(trace, "gmm::put"), "outputs", "values"),
		    "[[%" PRIu64 ",%" PRIu64 ",128,16,4,\"cpu\"]]", child.id, parent.id);
	json_decref(trace);
}

TEST_F(record, adoptions_alone_are_read_as_a_recording)
{
	struct gmm_traced_figures figures = { sizeof(figures) };
	uint32_t one[16], other[32];
	struct gmm_trace *trace;

	adopted(RIG, one, sizeof(one), 0);
	adopted(RIG, other, sizeof(other), 0);
	OK(gmm_trace_start(PATH));
	OK(gmm_trace_stop());
	OK(gmm_trace_open(PATH, NULL, &trace));
	OK(gmm_trace_figures(trace, GMM_TRACE_ALL_DEVICES, &figures));
	EXPECT_EQ(sizeof(one) + sizeof(other), figures.peak_bytes);
	gmm_trace_close(trace);
}

TEST_F(record, what_is_not_whole_elements_is_bytes)
{
	struct gmm_tensor odd = words_at(words(RIG, 64, GMM_HOST).id, 3, 8);
	json_t *trace;

	OK(gmm_trace_start(PATH));
	OK(gmm_put(STREAM, &odd, (char[8]){}));
	trace = stop();
	EXPECT_JSON(column(named(trace, "gmm::put"), "outputs", "values"),
		    "[[%" PRIu64 ",%" PRIu64 ",3,8,1,\"cpu\"]]", odd.id, odd.id);
	json_decref(trace);
}

TEST_F(record, a_label_stays_one_string)
{
	json_t *trace, *label;
	gmm_id id;

	OK(gmm_trace_start(PATH));
	OK(gmm_alloc(GMM, 1, GMM_OPTS(gmm_alloc_opts, .label = "a\"b\\\n\xff\xc3\xa9"), &id));
	trace = stop();
	label = json_array_get(column(named(trace, "gmm::alloc"), "inputs", "values"), 0);
	ASSERT_NE(NULL, label);
	EXPECT_STREQ("a\"b\\\\x0a\\xff\xc3\xa9", json_string_value(label));
	json_decref(trace);
}

TEST_F(record, closing_a_context_frees_only_its_own_storage)
{
	struct rig other;

	words(RIG, 64, GMM_HOST);
	OK(gmm_trace_start(PATH));
	rig_open(&other, NULL);
	words(&other, 64, GMM_HOST);
	rig_close(&other);
	OK(gmm_trace_stop());
	EXPECT_STREQ("alloc alloc free", calls(PATH));
}

TEST_F(record, misuse_is_refused)
{
	FAILS(EINVAL, "not recording", gmm_trace_stop());
	FAILS(ENOENT, "cannot create it", gmm_trace_start(scratch("no/such.json")));
	FAILS(EINVAL, "not a regular file", gmm_trace_start("/dev/null"));
	OK(gmm_trace_start(PATH));
	FAILS(EEXIST, "trace.json already", gmm_trace_start(scratch("second.json")));
	OK(gmm_trace_stop());
	EXPECT_STREQ("", calls(PATH));
}

/* Without a handler, so the test dies if the recorder runs into the limit. */
TEST_F(record, a_limit_on_the_size_cuts_the_trace_off)
{
	struct rlimit old;
	int ret;

	getrlimit(RLIMIT_FSIZE, &old);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 8192, old.rlim_max });
	ret = gmm_trace_start(PATH);
	for (int i = 0; i < 20; i++)
		alloc_and_free(GMM);
	setrlimit(RLIMIT_FSIZE, &old);
	OK(ret);
	FAILS(EIO, "is cut off: cannot write it: File too large", gmm_trace_stop());
}

TEST_F(record, nothing_follows_a_write_that_failed)
{
	struct rlimit old;
	size_t size;

	signal(SIGXFSZ, SIG_IGN);
	OK(gmm_trace_start(PATH));
	getrlimit(RLIMIT_FSIZE, &old);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 4000, old.rlim_max });
	for (int i = 0; i < 20; i++)
		alloc_and_free(GMM);
	setrlimit(RLIMIT_FSIZE, &old);
	alloc_and_free(GMM);
	FAILS(EIO, "is cut off", gmm_trace_stop());
	free(read_file(PATH, &size));
	EXPECT_EQ(4000, size);
}

/* Returns its wait status. */
static int in_child(void (*work)(const char *path), const char *path, pid_t *pid)
{
	int status;

	*pid = fork();
	if (!*pid) {
		work(path);
		_exit(0);
	}
	waitpid(*pid, &status, 0);
	return status;
}

static void work_a_little(void)
{
	struct gmm *gmm;

	must(gmm_open(GMM_OPTS(gmm_opts, .device = "host", .threads = 1), &gmm));
	alloc_and_free(gmm);
}

static void get_killed(const char *path)
{
	must(gmm_trace_start(path));
	work_a_little();
	raise(SIGKILL);
}

static void try_to_take_over(const char *path)
{
	if (gmm_trace_stop() != -EINVAL || gmm_trace_start(path) != -EEXIST)
		_exit(1);
	work_a_little();
	must(gmm_trace_stop());
}

/* These fork before there are threads, or ThreadSanitizer would lose track. */
TEST(a_killed_process_loses_no_node)
{
	FILE *file;
	pid_t pid;

	EXPECT_EQ(SIGKILL, in_child(get_killed, PATH, &pid));
	file = fopen(PATH, "a");
	ASSERT_NE(NULL, file);
	fputs("]}", file);
	fclose(file);
	EXPECT_STREQ("alloc free", calls(PATH));
	scratch_remove();
}

TEST(a_child_gets_a_file_of_its_own)
{
	char name[32];
	pid_t pid;

	setenv("GMM_TRACE", PATH, 1);
	OK(gmm_trace_start(PATH));
	EXPECT_EQ(0, in_child(try_to_take_over, PATH, &pid));
	OK(gmm_trace_stop());
	EXPECT_STREQ("", calls(PATH));
	snprintf(name, sizeof(name), "trace.%d.json", pid);
	EXPECT_STREQ("alloc free", calls(scratch(name)));
	scratch_remove();
}

#define THREADS 3

static atomic_bool finished;
static atomic_uint rounds;

static void *churn(void *gmm)
{
	struct gmm_tensor tensor;
	struct gmm_stream *stream;

	must(gmm_stream_create(gmm, NULL, &stream));
	for (; !finished; rounds++) {
		must(gmm_tensor_alloc(gmm, GMM_U8, 1, &(int64_t){ 16 },
				      GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &tensor));
		must(gmm_fill(stream, &tensor, ""));
		must(gmm_free(gmm, tensor.id));
		must(gmm_stream_sync(stream));
	}
	return NULL;
}

/* Counts the storages. Returns -1 unless each is allocated once, used, and freed at most once. */
static int count_valid_lifetimes(json_t *trace)
{
	json_t *seen = json_object(), *node;
	bool orderly = trace;
	int count;

	for (size_t i = 0; orderly && (node = node_at(trace, i)); i++) {
		bool born = !strcmp(name_of(node), "gmm::alloc");
		json_t *value =
			json_array_get(column(node, born ? "outputs" : "inputs", "values"), 0);
		char id[24];

		orderly = json_integer_value(json_object_get(node, "id")) == (json_int_t)i + 1;
		if (!value)
			continue;
		snprintf(id, sizeof(id), "%lld", json_integer_value(json_array_get(value, 1)));
		orderly &=
			born ? !json_object_get(seen, id) : json_is_true(json_object_get(seen, id));
		json_object_set_new(seen, id, json_boolean(strcmp(name_of(node), "gmm::free")));
	}
	count = orderly ? (int)json_object_size(seen) : -1;
	json_decref(seen);
	json_decref(trace);
	return count;
}

TEST_F(record, starts_and_stops_race_with_threads_in_two_contexts)
{
	pthread_t threads[THREADS];
	struct rig other;

	rig_open(&other, NULL);
	for (int i = 0; i < THREADS; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, churn, i ? GMM : other.gmm));
	for (int i = 0; i < 10; i++) {
		OK(gmm_trace_start(PATH));
		for (unsigned int end = rounds + 20 + THREADS; rounds < end;)
			usleep(100);
		EXPECT_LE(20, count_valid_lifetimes(stop()));
	}
	finished = true;
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	rig_close(&other);
}

TEST_HARNESS_MAIN
