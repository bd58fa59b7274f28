// SPDX-License-Identifier: GPL-2.0
/*
 * usage: loader GRAPHS WEIGHTS OUT
 *
 * The other process: it has no kernels and no recorder, and allocates in an order of its own. It
 * launches each graph, last first, on "x.NAME" of WEIGHTS, and saves each "y" under its graph's
 * name. The exit status is the errno of a failure.
 */
#include <stdio.h>
#include <stdlib.h>

#include <libgmm.h>

#define MAX_GRAPHS 8

static struct gmm *gmm;

static void must(int ret)
{
	if (!ret)
		return;
	fprintf(stderr, "# loader: %s\n", gmm_last_error());
	gmm_close(gmm);
	_Exit(-ret);
}

static struct gmm_tensor run(struct gmm_graph *graph, const struct gmm_tensor *x,
			     struct gmm_stream *stream)
{
	struct gmm_tensor tensors[2] = { *x };

	must(gmm_tensor_alloc(gmm, x->dtype, x->ndim, x->shape,
			      GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &tensors[1]));
	must(gmm_graph_bind(graph, &(struct gmm_list){ 2, tensors, (const char *[]){ "x", "y" } },
			    NULL));
	must(gmm_graph_launch(graph, stream));
	return tensors[1];
}

int main(int argc, char **argv)
{
	struct gmm_tensor results[MAX_GRAPHS];
	struct gmm_checkpoint *weights;
	struct gmm_graphs *graphs;
	struct gmm_stream *stream;
	struct gmm_list *inputs;
	char name[64];

	if (argc != 4 || getenv("LD_PRELOAD"))
		return 126;
	must(gmm_open(GMM_OPTS(gmm_opts, .device = "cuda"), &gmm));
	must(gmm_stream_create(gmm, NULL, &stream));
	must(gmm_checkpoint_open(argv[2], &weights));
	must(gmm_checkpoint_load(gmm, weights, GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE),
				 &inputs));
	must(gmm_graphs_load(
		gmm, argv[1],
		GMM_OPTS(gmm_graph_load_opts, .flags = GMM_GRAPH_LOAD_TEST, .weights = weights),
		&graphs));
	if (graphs->count > MAX_GRAPHS)
		return 126;

	for (size_t i = graphs->count; i--;) {
		snprintf(name, sizeof(name), "x.%s", graphs->names[i]);
		results[i] = run(graphs->graphs[i], gmm_list_find(inputs, name), stream);
	}
	must(gmm_save(gmm, argv[3], &(struct gmm_list){ graphs->count, results, graphs->names },
		      NULL));
	gmm_list_release(inputs);
	gmm_checkpoint_close(weights);
	gmm_close(gmm);
	return 0;
}
