// SPDX-License-Identifier: MIT
/*
 * Times launches at 10 and at 10,000 read-only bindings, and prints JSON for graph.py.
 *
 * Both graphs have the same nodes, each of which adds one term to the sum. The large
 * one's nodes take more terms than they add, so that every binding is an operand.
 *
 * One launch is in flight at a time, so nothing is spread over a batch. The stream's
 * thread is held in a *gate* while the caller is timed, and the caller sleeps while
 * that thread is: no timing includes waking a thread.
 *
 * The graphs have 25 kernel nodes, and alternate in rounds of 1,000 launches. "launch" is
 * gmm_graph_launch(): checks, versions, in-flight marks and queueing. "retire" is the
 * gmm_event_sync() that finds it finished and releases its storage. Their target also applies to
 * all phases together, with "run": the stream's thread and the nodes.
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
	PHASE_RETIRE,
	NR_PHASES
};

struct variant {
	struct fixture fixture;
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
	struct variant *variant = *(struct variant *const *)packed;

	variant->entered_at = now();
	sem_post(&variant->entered);
	sem_wait(&variant->opened);
	variant->left_at = now();
}

static void queue_gate(struct variant *variant)
{
	need(!gmm_launch(variant->fixture.stream, variant->gate, 1, &variant,
			 &(struct gmm_list){}) &&
		     !gmm_event_record(variant->fixture.stream, &variant->gate_end),
	     "no gate");
}

static void capture(struct variant *variant, size_t nr_terms)
{
	size_t each = (nr_terms + NODES - 1) / NODES;
	struct gmm_tensor operands[1 + MANY / NODES];
	struct gmm_param params[1 + MANY / NODES];
	const struct fixture *fixture = &variant->fixture;
	struct gmm_kernel *kernel;

	for (size_t i = 0; i <= each; i++)
		params[i] = (struct gmm_param){ i * sizeof(void *), i ? GMM_READ : GMM_WRITE };
	need(!gmm_kernel_register(fixture->gmm,
				  GMM_OPTS(gmm_kernel_def, .name = "add_first", .host = add_first,
					   .args_size = sizeof(struct wide_args), .params = params,
					   .nr_params = 1 + each),
				  &kernel) &&
		     !gmm_capture_begin(fixture->stream),
	     "no capture");
	operands[0] = *fixture->sum;
	for (size_t node = 0; node < NODES; node++) {
		for (size_t i = 0; i < each; i++)
			operands[1 + i] = fixture->terms[(node * each + i) % nr_terms];
		need(!gmm_launch(fixture->stream, kernel, 1, NULL,
				 &(struct gmm_list){ 1 + each, operands }),
		     "a node was refused");
	}
	variant->graph = fixture_capture_end(fixture);
}

static void variant_open(struct variant *variant, size_t nr_terms)
{
	fixture_open(&variant->fixture, "host", nr_terms);
	capture(variant, nr_terms);
	need(!sem_init(&variant->entered, 0, 0) && !sem_init(&variant->opened, 0, 0) &&
		     !gmm_kernel_register(variant->fixture.gmm,
					  GMM_OPTS(gmm_kernel_def, .name = "gate",
						   .host = hold_gate, .args_size = sizeof(variant),
						   .flags = GMM_KERNEL_HOST_CALL),
					  &variant->gate),
	     "no gate");
	queue_gate(variant);
	sem_wait(&variant->entered);
}

static void variant_close(struct variant *variant)
{
	struct fixture *fixture = &variant->fixture;

	sem_post(&variant->opened);
	need(!gmm_free(fixture->gmm, fixture->terms[fixture->bindings.count - 2].id) &&
		     gmm_graph_launch(variant->graph, fixture->stream) == -ESTALE,
	     "a launch with a stale binding was not refused");
	fixture_close(fixture, (ROUNDS + 1) * LAUNCHES * NODES);
}

static void churn(struct variant *variant)
{
	for (size_t i = 0; i < UNRELATED; i++)
		need((!variant->unrelated[i] ||
		      !gmm_free(variant->fixture.gmm, variant->unrelated[i])) &&
			     !gmm_alloc(variant->fixture.gmm, 256 << i,
					GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE),
					&variant->unrelated[i]),
		     "no unrelated storage");
}

/* Starts and ends with the stream's thread in a gate. */
static void time_launch(struct variant *variant, bool churns, double ns[NR_PHASES])
{
	struct gmm_event passed = variant->gate_end, launched;
	struct gmm_stream *stream = variant->fixture.stream;
	double start = now();

	if (churns) {
		churn(variant);
		ns[PHASE_CHURN] += now() - start;
	}

	start = now();
	need(!gmm_graph_launch(variant->graph, stream), "the launch was refused");
	ns[PHASE_LAUNCH] += now() - start;

	need(!gmm_event_record(stream, &launched), "no event");
	queue_gate(variant);
	sem_post(&variant->opened);
	sem_wait(&variant->entered);
	ns[PHASE_RUN] += variant->entered_at - variant->left_at;
	need(!gmm_event_sync(&passed), "the gate failed");

	start = now();
	need(!gmm_event_sync(&launched), "the launch failed");
	ns[PHASE_RETIRE] += now() - start;
}

static void time_round(struct variant *variant, bool churns, int round)
{
	double ns[NR_PHASES] = {};

	for (int i = 0; i < LAUNCHES; i++)
		time_launch(variant, churns, ns);
	for (int phase = 0; phase < NR_PHASES; phase++)
		variant->ns[phase][round] = ns[phase] / LAUNCHES;
}

int main(int argc, char **argv)
{
	static const char *const names[][NR_PHASES] = {
		{ "few churn", "few launch", "few run", "few retire" },
		{ "many churn", "many launch", "many run", "many retire" },
	};
	bool churns = argc == 2 && !strcmp(argv[1], "churn");
	static struct variant variants[2];

	if (!churns && (argc != 2 || strcmp(argv[1], "quiet") != 0)) {
		fprintf(stderr, "Usage: graph_launch quiet|churn\n");
		return 2;
	}
	variant_open(&variants[0], FEW);
	variant_open(&variants[1], MANY);
	/* The first round warms up, and is overwritten. */
	for (int i = 0; i <= ROUNDS; i++) {
		time_round(&variants[0], churns, i % ROUNDS);
		time_round(&variants[1], churns, i % ROUNDS);
	}
	for (int i = 0; i < 2; i++) {
		variant_close(&variants[i]);
		for (int phase = 0; phase < NR_PHASES; phase++)
			print_rounds(i || phase ? ", " : "{", names[i][phase],
				     variants[i].ns[phase]);
	}
	puts("}");
	return 0;
}
