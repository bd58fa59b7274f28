// SPDX-License-Identifier: MIT
/* The steps of scripts/demo. Each command is a process of its own. */
#include <errno.h>
#include <limits.h>
#include <string.h>

#include <libgmm/kernel.h>

#include "demo.h"
#include "kernels.h"

GMM_KERNEL_DECLARE(leaky_relu);
extern const char kernels_image[], kernels_image_end[];

void check(int ret)
{
	if (ret)
		die(gmm_last_error());
}

void *must(void *allocated)
{
	if (!allocated)
		die("out of memory");
	return allocated;
}

void expect_refusal(struct demo *demo, struct gmm_graph *graph)
{
	int ret = gmm_graph_launch(graph, demo->stream);

	if (ret != -ESTALE)
		die(ret ? gmm_last_error() : "the graph ran with a stale binding");
	printf("   The replay is refused:\n     %s\n", gmm_last_error());
}

uint64_t bytes_of(const struct gmm_tensor *tensor)
{
	return gmm_tensor_count(tensor) * gmm_dtype_bits(tensor->dtype) / 8;
}

struct gmm_tensor alloc_like(struct demo *demo, const struct gmm_tensor *like, uint32_t dtype,
			     enum gmm_place place, const char *label)
{
	struct gmm_tensor tensor;

	check(gmm_tensor_alloc(demo->gmm, dtype, like->ndim, like->shape,
			       GMM_OPTS(gmm_alloc_opts, .place = place, .label = label), &tensor));
	return tensor;
}

struct gmm_list *load(struct demo *demo, const char *path, enum gmm_place place)
{
	struct gmm_list *list;

	check(gmm_load(demo->gmm, path, GMM_OPTS(gmm_load_opts, .place = place), &list));
	return list;
}

const char *path_in(const char *dir, const char *name)
{
	static char path[PATH_MAX];

	if (snprintf(path, sizeof(path), "%s/%s", dir, name) >= (int)sizeof(path))
		die("the directory's name is too long");
	return path;
}

static void demo_open(struct demo *demo)
{
	static const struct gmm_param x = { offsetof(struct leaky_relu_args, x), GMM_WRITE,
					    GMM_BF16 };
	struct gmm_kernel_def def = {
		.size = sizeof(def),
		.name = "leaky_relu",
		.host = leaky_relu,
		.args_size = sizeof(struct leaky_relu_args),
		.params = &x,
		.nr_params = 1,
	};

#ifdef HAVE_IMAGE
	def.image = kernels_image;
	def.image_size = (uintptr_t)kernels_image_end - (uintptr_t)kernels_image;
#endif
	check(gmm_open(NULL, &demo->gmm));
	check(gmm_stream_create(demo->gmm, NULL, &demo->stream));
	check(gmm_kernel_register(demo->gmm, &def, &demo->leaky_relu));
}

static const struct {
	const char *name, *usage;
	int nr_args;
	void (*run)(struct demo *demo, char **args);
} commands[] = {
	{ "model", "FILE", 1, demo_model },
	{ "capture", "MODEL FOLDER", 2, demo_capture },
	{ "replay", "FOLDER", 1, demo_replay },
	{ "remap", "GMMSTAT", 1, demo_remap },
	{},
};

int main(int argc, char **argv)
{
	static struct demo demo;

	setvbuf(stdout, NULL, _IOLBF, 0);
	for (size_t i = 0; commands[i].name; i++) {
		if (argc != commands[i].nr_args + 2 || strcmp(argv[1], commands[i].name) != 0)
			continue;
		demo_open(&demo);
		commands[i].run(&demo, argv + 2);
		gmm_close(demo.gmm);
		return EXIT_SUCCESS;
	}
	for (size_t i = 0; commands[i].name; i++)
		fprintf(stderr, "%s demo %s %s\n", i ? "      " : "Usage:", commands[i].name,
			commands[i].usage);
	return 2;
}
