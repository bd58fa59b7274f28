// SPDX-License-Identifier: GPL-2.0
/*
 * Saves a file's tensors again from the device, for test_save.py to read. A matrix
 * called "w" gets the views "w.tied", "w.turned" and "w.head", its first two rows.
 */
#include <err.h>
#include <stdlib.h>

#include <libgmm.h>

#define MAX_TENSORS 64

static void check(int ret)
{
	if (ret)
		errx(1, "%s", gmm_last_error());
}

int main(int argc, char **argv)
{
	static struct gmm_tensor tensors[MAX_TENSORS + 3];
	const char *names[MAX_TENSORS + 3];
	const struct gmm_tensor *w;
	struct gmm_list *loaded;
	struct gmm *gmm;
	size_t count;

	if (argc != 5)
		errx(2, "usage: resave SOURCE DESTINATION SHARD_SIZE FLAGS");
	check(gmm_open(NULL, &gmm));
	check(gmm_load(gmm, argv[1], GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &loaded));
	w = gmm_list_find(loaded, "w");
	if (!w || w->ndim != 2 || loaded->count > MAX_TENSORS)
		errx(1, "the file needs a matrix \"w\", and at most %d tensors", MAX_TENSORS);

	count = loaded->count;
	for (size_t i = 0; i < count; i++) {
		tensors[i] = loaded->tensors[i];
		names[i] = loaded->names[i];
	}
	names[count] = "w.tied";
	tensors[count++] = *w;
	names[count] = "w.turned";
	tensors[count++] = (struct gmm_tensor){
		w->id, 0, w->dtype, 2, { w->shape[1], w->shape[0] }, { 1, w->shape[1] }
	};
	names[count] = "w.head";
	tensors[count] = *w;
	tensors[count++].shape[0] = 2;
	check(gmm_save(gmm, argv[2], &(struct gmm_list){ count, tensors, names },
		       GMM_OPTS(gmm_save_opts, .shard_size = strtoull(argv[3], NULL, 0),
				.flags = strtoul(argv[4], NULL, 0))));
	gmm_list_release(loaded);
	gmm_close(gmm);
	return 0;
}
