// SPDX-License-Identifier: MIT
/*
 * Times launches at 10 and at 10,000 read-only bindings, and prints JSON for graph.py.
 *
 * Both graphs have the same nodes, each of which adds one term to the sum. The large
 * one's nodes take more terms than they add, so that every binding is an operand.
 *
 * One launch is in flight at a time, so nothing is spread over a batch. The stream's
 * thread is held in a *gate* while the caller is timed, and the caller sleeps while
 * that thread is: no figure includes waking a thread.
 */
#include <errno.h>
#include <semaphore.h>
#include <stdbool.h>
#include <string.h>

#include "graph_fixture.h"

#define NODES 25
#define FEW 10
#define MANY 10000
#define LAUNCHES 1000
#define UNRELATED 8

enum phase {
	PHASE_CHURN,
	PHASE_LAUNCH,
	PHASE_RUN,
	PHASE_LAND,
	NR_PHASES
};

struct side {
	struct scene scene;
	struct gmm_graph *graph;
	struct gmm_kernel *gate;
	struct gmm_event gate_end;
	sem_t entered, opened;
	double entered_at, left_at;
	gmm_id unrelated[UNRELATED];
	double ns[NR_PHASES][ROUNDS];
};

struct wide_args {
	uint32_t *at[1 + MANY / NODES];
};

static void add_first(const void *packed, uint64_t begin, uint64_t end)
{
	const struct wide_args *args = packed;

	*args->at[0] += *args->at[1];
}

static void hold_gate(const void *packed, uint64_t begin, uint64_t end)
{
	struct side *side = *(struct side *const *)packed;

	side->entered_at = now();
	sem_post(&side->entered);
	sem_wait(&side->opened);
	side->left_at = now();
}

static void queue_gate(struct side *side)
{
	need(!gmm_launch(side->scene.stream, side->gate, 1, &side, &(struct gmm_list){}) &&
		     !gmm_event_record(side->scene.stream, &side->gate_end),
	     "no gate");
}

static void capture(struct side *side, size_t nr_terms)
{
	size_t each = (nr_terms + NODES - 1) / NODES;
	struct gmm_tensor operands[1 + MANY / NODES];
	struct gmm_param params[1 + MANY / NODES];
	const struct scene *scene = &side->scene;
	struct gmm_kernel *kernel;

	for (size_t i = 0; i <= each; i++)
		params[i] = (struct gmm_param){ i * sizeof(void *), i ? GMM_READ : GMM_WRITE };
	need(!gmm_kernel_register(scene->gmm,
				  GMM_OPTS(gmm_kernel_def, .name = "add_first", .host = add_first,
					   .args_size = sizeof(struct wide_args), .params = params,
					   .nr_params = 1 + each),
				  &kernel) &&
		     !gmm_capture_begin(scene->stream),
	     "no capture");
	operands[0] = *scene->sum;
	for (size_t node = 0; node < NODES; node++) {
		for (size_t i = 0; i < each; i++)
			operands[1 + i] = scene->terms[(node * each + i) % nr_terms];
		need(!gmm_launch(scene->stream, kernel, 1, NULL,
				 &(struct gmm_list){ 1 + each, operands }),
		     "a node was refused");
	}
	side->graph = scene_capture_end(scene);
}

static void side_open(struct side *side, size_t nr_terms)
{
	scene_open(&side->scene, "host", nr_terms);
	capture(side, nr_terms);
	need(!sem_init(&side->entered, 0, 0) && !sem_init(&side->opened, 0, 0) &&
		     !gmm_kernel_register(side->scene.gmm,
					  GMM_OPTS(gmm_kernel_def, .name = "gate",
						   .host = hold_gate, .args_size = sizeof(side),
						   .flags = GMM_KERNEL_HOST_CALL),
					  &side->gate),
	     "no gate");
	queue_gate(side);
	sem_wait(&side->entered);
}

static void side_close(struct side *side)
{
	struct scene *scene = &side->scene;

	sem_post(&side->opened);
	need(!gmm_free(scene->gmm, scene->terms[scene->bindings.count - 2].id) &&
		     gmm_graph_launch(side->graph, scene->stream) == -ESTALE,
	     "a launch with a dead binding was not refused");
	scene_close(scene, (ROUNDS + 1) * LAUNCHES * NODES);
}

static void churn(struct side *side)
{
	for (size_t i = 0; i < UNRELATED; i++)
		need((!side->unrelated[i] || !gmm_free(side->scene.gmm, side->unrelated[i])) &&
			     !gmm_alloc(side->scene.gmm, 256 << i,
					GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE),
					&side->unrelated[i]),
		     "no unrelated storage");
}

/* Starts and ends with the stream's thread in a gate. */
static void time_launch(struct side *side, bool churns, double ns[NR_PHASES])
{
	struct gmm_event passed = side->gate_end, launched;
	struct gmm_stream *stream = side->scene.stream;
	double start = now();

	if (churns) {
		churn(side);
		ns[PHASE_CHURN] += now() - start;
	}

	start = now();
	need(!gmm_graph_launch(side->graph, stream), "the launch was refused");
	ns[PHASE_LAUNCH] += now() - start;

	need(!gmm_event_record(stream, &launched), "no event");
	queue_gate(side);
	sem_post(&side->opened);
	sem_wait(&side->entered);
	ns[PHASE_RUN] += side->entered_at - side->left_at;
	need(!gmm_event_sync(&passed), "the gate failed");

	start = now();
	need(!gmm_event_sync(&launched), "the launch failed");
	ns[PHASE_LAND] += now() - start;
}

static void time_round(struct side *side, bool churns, int round)
{
	double ns[NR_PHASES] = {};

	for (int i = 0; i < LAUNCHES; i++)
		time_launch(side, churns, ns);
	for (int phase = 0; phase < NR_PHASES; phase++)
		side->ns[phase][round] = ns[phase] / LAUNCHES;
}

int main(int argc, char **argv)
{
	static const char *const names[][NR_PHASES] = {
		{ "few churn", "few launch", "few run", "few land" },
		{ "many churn", "many launch", "many run", "many land" },
	};
	bool churns = argc == 2 && !strcmp(argv[1], "churn");
	static struct side sides[2];

	if (!churns && (argc != 2 || strcmp(argv[1], "quiet") != 0)) {
		fprintf(stderr, "Usage: graph_launch quiet|churn\n");
		return 2;
	}
	side_open(&sides[0], FEW);
	side_open(&sides[1], MANY);
	/* The first round warms up, and is overwritten. */
	for (int i = 0; i <= ROUNDS; i++) {
		time_round(&sides[0], churns, i % ROUNDS);
		time_round(&sides[1], churns, i % ROUNDS);
	}
	for (int i = 0; i < 2; i++) {
		side_close(&sides[i]);
		for (int phase = 0; phase < NR_PHASES; phase++)
			print_rounds(i || phase ? ", " : "{", names[i][phase], sides[i].ns[phase]);
	}
	puts("}");
	return 0;
}
