// SPDX-License-Identifier: GPL-2.0
/* For test_cast.py: casts all of a safetensors file as one list, on the device. */
#include <err.h>
#include <stdlib.h>
#include <string.h>

#include <libgmm.h>

static void must(int ret)
{
	if (ret)
		errx(1, "%s", gmm_last_error());
}

static uint32_t dtype_named(const char *name)
{
	for (uint32_t dtype = 1; gmm_dtype_name(dtype); dtype++)
		if (!strcmp(gmm_dtype_name(dtype), name))
			return dtype;
	errx(2, "%s is not a dtype", name);
}

int main(int argc, char **argv)
{
	struct gmm_list *src, dst;
	struct gmm_stream *stream;
	struct gmm *gmm;

	if (argc < 4)
		errx(2, "usage: cast_file IN OUT DTYPE [saturate]");
	must(gmm_open(NULL, &gmm));
	must(gmm_stream_create(gmm, NULL, &stream));
	must(gmm_load(gmm, argv[1], GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &src));

	dst = *src;
	dst.tensors = calloc(dst.count, sizeof(*dst.tensors));
	if (!dst.tensors)
		err(1, "calloc");
	for (size_t i = 0; i < dst.count; i++)
		must(gmm_tensor_alloc(
			gmm, dtype_named(argv[3]), src->tensors[i].ndim, src->tensors[i].shape,
			GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &dst.tensors[i]));
	must(gmm_cast_list(stream, &dst, src,
			   GMM_OPTS(gmm_cast_opts, .flags = argc > 4 ? GMM_CAST_SATURATE : 0)));
	must(gmm_stream_sync(stream));
	must(gmm_save(gmm, argv[2], &dst, NULL));

	free(dst.tensors);
	gmm_list_release(src);
	gmm_close(gmm);
	return 0;
}
