// SPDX-License-Identifier: GPL-2.0
/* usage: PROGRAM example_NAME */
#include <dlfcn.h>

#include "harness.h"

struct gmm *gmm;
struct gmm_stream *stream;
struct gmm_tensor x, y;

void check(int ret)
{
	if (ret)
		errx(1, "%s", gmm_last_error());
}

void skip(const char *why)
{
	puts(why);
	exit(4);
}

struct gmm_info context_info(void)
{
	struct gmm_info info = { .size = sizeof(info) };

	check(gmm_query(gmm, &info));
	return info;
}

struct gmm_tensor filled(float value)
{
	struct gmm_tensor tensor;

	check(gmm_tensor_alloc(gmm, GMM_F32, 1, (int64_t[]){ X_COUNT },
			       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &tensor));
	check(gmm_fill(stream, &tensor, &value));
	return tensor;
}

float element(const struct gmm_tensor *tensor, size_t index)
{
	struct gmm_tensor host, wide;
	float *values;

	check(gmm_tensor_alloc(gmm, tensor->dtype, tensor->ndim, tensor->shape, NULL, &host));
	check(gmm_tensor_alloc(gmm, GMM_F32, tensor->ndim, tensor->shape, NULL, &wide));
	check(gmm_copy(stream, &host, tensor));
	check(gmm_cast(stream, &wide, &host, NULL));
	check(gmm_stream_sync(stream));
	check(gmm_address(gmm, wide.id, (void **)&values));
	return values[index];
}

struct gmm_list *loaded(const char *path)
{
	struct gmm_list *list;

	check(gmm_load(gmm, path, GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &list));
	return list;
}

int main(int argc, char **argv)
{
	void (*example)(void) = dlsym(RTLD_DEFAULT, argv[1]);

	if (!example)
		errx(1, "%s", dlerror());
	check(gmm_open(NULL, &gmm));
	check(gmm_stream_create(gmm, NULL, &stream));
	x = filled(1);
	y = filled(0);
	example();
	check(gmm_stream_sync(stream));
	gmm_close(gmm);
	return 0;
}
