// SPDX-License-Identifier: GPL-2.0
#include <dirent.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>

#include "saved.h"

static const char *const names[MODEL_TENSORS] = { "a", "b", "c" };
/* Tensor "b" has two chunks. */
static const size_t sizes[MODEL_TENSORS] = { 100, 260 * KIB, 4 * KIB };

static int remove_one(const char *path, const struct stat *st, int type, struct FTW *ftw)
{
	return remove(path);
}

void remove_tree(const char *path)
{
	nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

bool save_rig_finish(struct rig *rig)
{
	rig_close(rig);
	disk_reset();
	remove_tree(scratch(""));
	return !leaked();
}

void model_init(struct rig *rig, struct model *model, int version)
{
	model->list = (struct gmm_list){ MODEL_TENSORS, model->tensors, names };
	for (size_t i = 0; i < MODEL_TENSORS; i++) {
		model->tensors[i] = patterned(rig, sizes[i], i ? GMM_DEVICE : GMM_HOST,
					      version * MODEL_TENSORS + i);
		model->entries[i] =
			(struct gmm_writer_entry){ names[i], GMM_U32, 1, model->tensors[i].shape };
	}
}

int model_write(struct rig *rig, const char *path, const struct model *model,
		const struct gmm_save_opts *opts)
{
	struct gmm_writer *writer;
	int ret = gmm_writer_create(rig->gmm, path, model->entries, MODEL_TENSORS, opts, &writer);

	if (ret)
		return ret;
	/* The commit reports their failures. */
	for (size_t i = MODEL_TENSORS; i--;)
		gmm_writer_write_tensor(writer, i, &model->tensors[i]);
	return gmm_writer_commit(writer);
}

static bool is_version(struct rig *rig, const struct gmm_list *list, int version)
{
	for (size_t i = 0; i < MODEL_TENSORS; i++) {
		const struct gmm_tensor *tensor = gmm_list_find(list, names[i]);

		if (!tensor || gmm_tensor_count(tensor) * 4 != sizes[i] ||
		    !pattern_is(address(rig, tensor->id), sizes[i], version * MODEL_TENSORS + i))
			return false;
	}
	return list->count == MODEL_TENSORS;
}

int version_at(struct rig *rig, const char *path)
{
	struct gmm_list *list;
	int ret = gmm_load(rig->gmm, path, GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_BUFFERED),
			   &list);

	if (ret)
		return ret;
	for (ret = 20; ret && !is_version(rig, list, ret);)
		ret--;
	gmm_list_release(list);
	return ret;
}

const char *listing(const char *path)
{
	static char text[16 * KIB];
	struct dirent **entries;
	int count = scandir(path, &entries, NULL, alphasort);
	size_t length = 0;

	if (count < 0)
		return "no directory";
	text[0] = '\0';
	for (int i = 0; i < count; i++) {
		const char *name = entries[i]->d_name;

		if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && length < sizeof(text))
			length += snprintf(text + length, sizeof(text) - length, "%s ", name);
		free(entries[i]);
	}
	free(entries);
	return text;
}

static bool same_file(const char *a, const char *b)
{
	size_t size, other_size;
	char *first = read_file(a, &size), *second = read_file(b, &other_size);
	bool same = size == other_size && !memcmp(first, second, size);

	free(first);
	free(second);
	return same;
}

bool same_contents(const char *a, const char *b)
{
	char *all, *rest, left[PATH_MAX], right[PATH_MAX];
	struct stat st;
	bool same;

	if (stat(a, &st) || !S_ISDIR(st.st_mode))
		return same_file(a, b);
	all = strdup(listing(a));
	same = all && *all && !strcmp(all, listing(b));
	for (char *name = same ? strtok_r(all, " ", &rest) : NULL; same && name;
	     name = strtok_r(NULL, " ", &rest)) {
		snprintf(left, sizeof(left), "%s/%s", a, name);
		snprintf(right, sizeof(right), "%s/%s", b, name);
		same = same_file(left, right);
	}
	free(all);
	return same;
}
