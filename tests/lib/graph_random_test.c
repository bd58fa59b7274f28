// SPDX-License-Identifier: GPL-2.0
/*
 * Seeded programs on three streams, which wait for each other no more than their
 * data needs. Each must give the eager result as a graph, rebound, and from a file.
 */
#include <stdio.h>

#include "graph_model.h"

#define SEEDS 12
#define STEPS 60
#define STREAMS 3
#define BOUND 6
#define BYTES 1024

static const char *const names[BOUND] = { "a", "b", "c", "d", "pinned", "pageable" };

struct buffer {
	struct gmm_tensor tensor;
	bool on_host;
	struct gmm_event written, read[STREAMS];
};

struct program {
	struct rig rig; /* with the stream of the step */
	struct gmm_stream *streams[STREAMS];
	struct gmm_kernel *mix;
	unsigned int seed, turn;
	bool capturing;
	struct buffer buffers[BOUND + 4]; /* the last ones are temporaries, once they are made */
};

static void mix(const void *args, uint64_t begin, uint64_t end)
{
	uint32_t *x = *(uint32_t *const *)args;

	for (uint64_t i = begin; i < end; i++)
		x[i] = x[i] * 3 + 1;
}

static void program_open(struct program *p)
{
	rig_open(&p->rig, NULL);
	p->streams[0] = p->rig.stream;
	for (int i = 1; i < STREAMS; i++)
		p->streams[i] = new_stream(&p->rig);
	must(gmm_kernel_register(p->rig.gmm,
				 GMM_OPTS(gmm_kernel_def, .name = "mix", .host = mix,
					  .args_size = sizeof(void *), .nr_params = 1,
					  .params = &(struct gmm_param){},
					  .flags = GMM_KERNEL_HOST_CALL),
				 &p->mix));
}

static unsigned int below(struct program *p, unsigned int limit)
{
	return rand_r(&p->seed) % limit;
}

static struct buffer *pick(struct program *p, const struct buffer * not, bool device_only)
{
	for (;;) {
		struct buffer *b = &p->buffers[below(p, ARRAY_SIZE(p->buffers))];

		if (b != not &&b->tensor.id && !(device_only && b->on_host))
			return b;
	}
}

static void before(struct program *p, const struct buffer *dst, const struct buffer *src)
{
	must(gmm_stream_wait(p->rig.stream, &src->written));
	must(gmm_stream_wait(p->rig.stream, &dst->written));
	for (int i = 0; i < STREAMS; i++)
		must(gmm_stream_wait(p->rig.stream, &dst->read[i]));
}

static void after(struct program *p, struct buffer *dst, struct buffer *src)
{
	must(gmm_event_record(p->rig.stream, &dst->written));
	src->read[p->turn] = dst->written;
}

static void renew(struct program *p, struct buffer *temporary)
{
	size_t bytes = BYTES * (1 + below(p, 3UL));
	enum gmm_place place = below(p, 4) ? GMM_DEVICE : GMM_HOST;

	*temporary = (struct buffer){ .on_host = place == GMM_HOST };
	temporary->tensor = p->capturing ? scratch_words(p->rig.stream, bytes, place) :
					   words(&p->rig, bytes, place);
	temporary->tensor = words_at(temporary->tensor.id, bytes - BYTES, BYTES);
}

static void step(struct program *p)
{
	unsigned int kind = below(p, 8), count = below(p, 65);
	bool on_device = kind >= 5;
	struct buffer *dst = kind < 2 ? &p->buffers[BOUND + below(p, 4)] : pick(p, NULL, on_device);
	struct buffer *src = pick(p, dst, on_device);
	struct gmm_tensor to, from;
	uint32_t values[64];

	if (kind < 2)
		renew(p, dst);
	to = words_at(dst->tensor.id, dst->tensor.offset + 4UL * below(p, 128), 4UL * count);
	from = words_at(src->tensor.id, src->tensor.offset + 4UL * below(p, 128), 4UL * count);
	pattern_set(values, sizeof(values), p->seed);

	before(p, dst, src);
	if (kind < 2) {
		must(gmm_copy(p->rig.stream, &dst->tensor, &src->tensor));
	} else if (kind == 2) {
		must(gmm_put(p->rig.stream, &to, values));
	} else if (kind == 3 && dst->on_host) {
		must(gmm_launch(p->rig.stream, p->mix, count, NULL, LIST(NULL, to)));
	} else if (kind == 3) {
		must(gmm_fill(p->rig.stream, &to, values));
	} else if (kind == 4) {
		must(gmm_copy(p->rig.stream, &to, &from));
	} else if (kind == 5) {
		to.dtype = GMM_F32;
		from.strides[0] = 2;
		must(gmm_cast(p->rig.stream, &to, &from, NULL));
	} else {
		must(launch_axpy(&p->rig, to, values[0], from));
	}
	after(p, dst, src);
}

static void run(struct program *p, unsigned int seed, const struct gmm_list *list)
{
	struct gmm_event start;

	p->seed = seed;
	memset(p->buffers, 0, sizeof(p->buffers));
	for (int i = 0; i < BOUND; i++)
		p->buffers[i] = (struct buffer){ list->tensors[i], i >= 4 };
	must(gmm_event_record(p->streams[0], &start));
	for (int i = 1; i < STREAMS; i++)
		must(gmm_stream_wait(p->streams[i], &start));

	for (int i = 0; i < STEPS; i++) {
		p->turn = below(p, STREAMS);
		p->rig.stream = p->streams[p->turn];
		step(p);
	}
	p->rig.stream = p->streams[0];
}

static struct gmm_list fresh(struct program *p, struct gmm_tensor tensors[BOUND], uint32_t pattern)
{
	char *pageable = map(NULL, BYTES);

	for (int i = 0; i < 5; i++)
		tensors[i] = patterned(&p->rig, BYTES, i < 4 ? GMM_DEVICE : GMM_HOST, pattern + i);
	pattern_set(pageable, BYTES, pattern + 5);
	tensors[5] = adopted(&p->rig, pageable, BYTES, 0);
	return (struct gmm_list){ BOUND, tensors, names };
}

/* Runs the program eagerly on tensors like those that the graph is bound to. */
static bool agrees(struct program *p, struct gmm_graph *graph, const struct gmm_list *bound,
		   unsigned int seed, uint32_t pattern)
{
	struct gmm_tensor tensors[BOUND];
	struct gmm_list eager = fresh(p, tensors, pattern);
	char want[BYTES], got[BYTES];
	bool same = true, changed = false;

	run(p, seed, &eager);
	for (int i = 0; i < STREAMS; i++)
		must(gmm_stream_sync(p->streams[i]));
	must(gmm_graph_launch(graph, p->rig.stream));
	for (int i = 0; i < BOUND; i++) {
		download(&p->rig, &tensors[i], want);
		download(&p->rig, &bound->tensors[i], got);
		same &= !memcmp(want, got, BYTES);
		changed |= !pattern_is(want, BYTES, pattern + i);
	}
	return same && changed;
}

static bool agrees_rebound(struct program *p, struct gmm_graph *graph, unsigned int seed)
{
	struct gmm_tensor tensors[BOUND];
	struct gmm_list list = fresh(p, tensors, 100 + seed);

	must(gmm_graph_bind(graph, &list, NULL));
	return agrees(p, graph, &list, seed, 100 + seed);
}

static int capture_all(const char *path)
{
	struct gmm_graph *graphs[SEEDS];
	const char *labels[SEEDS];
	struct program p = {};
	char text[SEEDS][8];
	int wrong = 0;

	program_open(&p);
	for (unsigned int seed = 0; seed < SEEDS; seed++) {
		struct gmm_tensor tensors[BOUND];
		struct gmm_list list = fresh(&p, tensors, 1);

		must(gmm_capture_begin(p.rig.stream));
		p.capturing = true;
		run(&p, seed, &list);
		p.capturing = false;
		must(gmm_capture_end(p.rig.stream, &list, NULL, &graphs[seed]));
		wrong += !agrees(&p, graphs[seed], &list, seed, 1);

		for (int i = 0; i < BOUND; i++)
			must(gmm_free(p.rig.gmm, tensors[i].id));
		wrong += !agrees_rebound(&p, graphs[seed], seed);
		snprintf(text[seed], sizeof(text[seed]), "%u", seed);
		labels[seed] = text[seed];
	}
	must(gmm_graphs_save(&(struct gmm_graphs){ SEEDS, graphs, labels }, path, NULL));
	rig_close(&p.rig);
	return wrong + leaked();
}

TEST(random_graphs_give_the_eager_result)
{
	const char *path = scratch("graphs");
	struct gmm_graphs *loaded;
	struct program p = {};
	pid_t child = fork();
	int status;

	if (!child)
		_exit(capture_all(path));
	ASSERT_EQ(child, waitpid(child, &status, 0));
	ASSERT_EQ(0, status);

	program_open(&p);
	OK(gmm_graphs_load(p.rig.gmm, path, NULL, &loaded));
	for (unsigned int seed = SEEDS; seed--;) {
		EXPECT_TRUE(agrees_rebound(&p, loaded->graphs[seed], seed)) TH_LOG("seed %u", seed);
	}
	rig_close(&p.rig);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

TEST_HARNESS_MAIN
