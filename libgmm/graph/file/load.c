// SPDX-License-Identifier: MIT
/* Opens a graph file, and loads the kernels that the chosen graphs use. */
#include <inttypes.h>
#include <string.h>

#include "core/limits.h"
#include "core/opts.h"
#include "graph/file/limits.h"
#include "graph/file/import_format.h"

/* Up to here it is not worth finding out how much memory there is. */
#define SMALL_CLAIM (16 * MIB)

struct loaded {
	struct gmm_graphs list;
	struct gmm *gmm;
	struct context_child child;
	VEC(struct gmm_graph *) graphs;
	VEC(char *) names;
	VEC(size_t) indices; /* in the file */
};

static int find_blob(const struct loader *l, const char *name, const struct entry **out)
{
	*out = checkpoint_entry(l->file, name);
	if (!*out || (*out)->view || !(*out)->size)
		return fail(-EBADMSG, "its \"%s\" is missing", name);
	return 0;
}

static int read_entry(const struct entry *entry, struct contents *out)
{
	out->size = entry->size;
	out->bytes = malloc(out->size);
	return out->bytes ? checkpoint_read(entry, 0, out->bytes, out->size, true) : no_memory();
}

int loader_read(const struct loader *l, const char *name, struct contents *out)
{
	const struct entry *entry;

	return find_blob(l, name, &entry) ?: read_entry(entry, out);
}

static int read_json(const struct loader *l, const char *name, json_t **out)
{
	struct contents text = {};
	const struct entry *entry;
	int ret = find_blob(l, name, &entry);

	if (!ret)
		ret = check_json_size(name, entry->size, -EBADMSG) ?: read_entry(entry, &text);
	if (!ret)
		ret = json_parse(name, text.bytes, text.size, JSON_REJECT_DUPLICATES, out);
	free(text.bytes);
	return ret ? ret : check_json_counts(name, *out, -EBADMSG);
}

int loader_claim(struct loader *l, enum gmm_place place, uint64_t bytes)
{
	const struct device *device = l->gmm->device;
	const enum gmm_place in = device->is_gpu ? place : GMM_HOST;

	if (__builtin_add_overflow(l->claimed[in], bytes, &l->claimed[in]))
		l->claimed[in] = UINT64_MAX;
	if (l->claimed[in] <= SMALL_CLAIM)
		return 0;
	if (!l->room[in])
		l->room[in] = in == GMM_HOST ? limits_memory() : device->capacity;
	if (l->claimed[in] <= l->room[in])
		return 0;
	return fail(-ENOMEM,
		    "it asks for at least %" PRIu64 " bytes of %s memory; the limit is the %" PRIu64
		    " that there are",
		    l->claimed[in], place_name(in), l->room[in]);
}

static int loader_image(struct loader *l, size_t index, struct contents *out)
{
	const struct entry *entry;
	int ret = find_blob(l, blob_name(IMAGE_NAME, index), &entry);

	if (ret)
		return ret;
	if (!l->images[entry->index].bytes)
		ret = read_entry(entry, &l->images[entry->index]);
	*out = l->images[entry->index];
	return ret;
}

/* The context knows an image by all its bytes, so it is asked once and not for each function. */
int loader_module(struct loader *l, size_t index, struct image **out)
{
	struct contents bytes = {};
	const struct entry *entry;
	int ret = find_blob(l, blob_name(IMAGE_NAME, index), &entry);

	if (ret)
		return ret;
	if (!l->modules[entry->index])
		ret = read_entry(entry, &bytes) ?:
						  kernel_import_image(l->gmm, bytes.bytes, bytes.size,
								      &l->modules[entry->index]);
	free(bytes.bytes);
	*out = l->modules[entry->index];
	return ret;
}

static int read_param(json_t *json, struct gmm_param *param)
{
	const char *dtype = NULL;
	json_int_t offset;
	int write;
	int ret = unpack(json, "{s:I, s:b, s?s}", "offset", &offset, "write", &write, "dtype",
			 &dtype);

	if (ret)
		return ret;
	param->offset = min_u64(offset, UINT32_MAX);
	param->access = write ? GMM_WRITE : GMM_READ;
	return dtype ? decode_dtype(dtype, &param->dtype) : 0;
}

static int read_kernel(struct loader *l, json_t *json, struct gmm_kernel **out)
{
	json_int_t args_size, image = -1;
	struct gmm_kernel_def def = {};
	struct contents bytes = {};
	struct gmm_param *params;
	json_t *array;
	int host_call;
	int ret = unpack(json, "{s:s, s:I, s?I, s:b, s:o}", "name", &def.name, "args_size",
			 &args_size, "image", &image, "host_call", &host_call, "params", &array);

	if (ret)
		return fail_in(ret, "its kernel");
	def.flags = host_call ? GMM_KERNEL_HOST_CALL : 0;
	def.args_size = args_size;
	def.nr_params = json_array_size(array);
	def.params = params = new_array(def.nr_params, sizeof(*params));
	if (!params)
		return no_memory();
	for (size_t i = 0; i < def.nr_params && !ret; i++)
		ret = read_param(json_array_get(array, i), &params[i]);

	if (!ret && image >= 0)
		ret = loader_image(l, image, &bytes);
	def.image = bytes.bytes;
	def.image_size = bytes.size;
	if (!ret)
		ret = kernel_import(l->gmm, &def, out);
	free(params);
	return ret;
}

static int find_kernel(void *loader, uint64_t index, struct gmm_kernel **out)
{
	struct loader *l = loader;
	int ret = 0;

	if (index >= json_array_size(l->kernel_defs))
		return fail(-EBADMSG, "there is no kernel %" PRId64, (int64_t)index);
	if (!l->kernels[index])
		ret = read_kernel(l, json_array_get(l->kernel_defs, index), &l->kernels[index]);
	*out = l->kernels[index];
	return ret;
}

/* A graph takes its scratch at its first launch, so each one need only fit alone. */
static int claim_scratch(struct loader *l, const struct gmm_graph *graph)
{
	int ret = 0;

	l->claimed[GMM_HOST] = l->claimed[GMM_DEVICE] = 0;
	for (size_t i = 0; i < graph->count && !ret; i++)
		if (graph->bindings[i].role == GMM_ROLE_SCRATCH)
			ret = loader_claim(l, graph->bindings[i].place, graph->bindings[i].extent);
	return ret;
}

static int make_graph(struct loader *l, json_t *json, size_t index, struct gmm_graph **out)
{
	int ret;

	if (l->estate)
		return load_imported_graph(l, json, index, out);
	ret = decode_graph(l->gmm, json, find_kernel, l, out) ?: claim_scratch(l, *out);
	return ret ? ret : graph_finish(*out, l->opts.area);
}

static int read_graph(struct loader *l, size_t index, const char *name)
{
	struct loaded *loaded = l->loaded;
	size_t at = loaded->graphs.count;
	json_t *json = NULL;
	int ret = vec_push(&loaded->indices, index);

	if (!ret)
		ret = vec_push(&loaded->names, NULL) ?: vec_push(&loaded->graphs, NULL);
	if (ret)
		return ret;
	loaded->names.at[at] = strdup(name);
	ret = loaded->names.at[at] ? read_json(l, blob_name(GRAPH_NAME, index), &json) :
				     no_memory();
	if (!ret)
		ret = make_graph(l, json, index, &loaded->graphs.at[at]);
	json_decref(json);
	loaded->list = (struct gmm_graphs){ at + 1, loaded->graphs.at,
					    (const char *const *)loaded->names.at };
	return ret;
}

static int read_graphs(struct loader *l, const json_t *names)
{
	size_t count = json_array_size(names);

	if (!count)
		return fail(-EBADMSG, "its manifest names no graph");
	if (l->only_one && !l->opts.name && count > 1)
		return fail(-EINVAL, "it holds %zu graphs; name one, or call gmm_graphs_load()",
			    count);

	for (size_t i = 0; i < count; i++) {
		const char *name = json_string_value(json_array_get(names, i));
		int ret;

		if (!name)
			return fail(-EBADMSG, "graph %zu has no name", i);
		if (l->opts.name && strcmp(name, l->opts.name) != 0)
			continue;
		ret = read_graph(l, i, name);
		if (ret)
			return fail_in(ret, "graph \"%.200s\"", name);
		if (l->opts.name)
			return 0;
	}
	if (!l->opts.name)
		return 0;
	return fail(-ENOENT, "it has no graph \"%s\"; the first of its %zu is \"%.200s\"",
		    l->opts.name, count, json_string_value(json_array_get(names, 0)));
}

static int read_manifest(struct loader *l, bool imported)
{
	const struct device *device = l->gmm->device;
	const char *arch, *model;
	json_t *names;
	int ret = unpack(l->manifest, "{s:{s:s, s:s}, s:o, s:o}", "device", "arch", &arch, "model",
			 &model, "kernels", &l->kernel_defs, "graphs", &names);

	if (ret)
		return fail_in(ret, "its manifest");
	if (!imported && strcmp(arch, device->arch) != 0 &&
	    !(l->opts.flags & GMM_GRAPH_LOAD_ANY_DEVICE))
		return fail(
			-EXDEV,
			"it was captured on another device, %.40s (%.100s), and this is %s (%s); "
			"capture it again here, or load it with the flag GMM_GRAPH_LOAD_ANY_DEVICE",
			arch, model, device->arch, device->model);

	l->kernels = new_array(json_array_size(l->kernel_defs), sizeof(struct gmm_kernel *));
	l->images = new_array(l->file->entries.count, sizeof(*l->images));
	l->modules = new_array(l->file->entries.count, sizeof(struct image *));
	if (!l->kernels || !l->images || !l->modules)
		return no_memory();
	if (!imported)
		return read_graphs(l, names);
	ret = load_imported_begin(l) ?: read_graphs(l, names);
	return ret ? ret : load_imported_finish(l, &l->loaded->list, l->loaded->indices.at);
}

static int read_file(struct loader *l)
{
	const char *kind = checkpoint_value(l->file, KIND_KEY);
	bool imported = kind && !strcmp(kind, KIND_IMPORTED);
	int ret;

	if (!kind)
		return fail(-EBADMSG, "it holds tensors, not a graph; gmm_load() reads those");
	if (!imported && strcmp(kind, KIND_GRAPH) != 0)
		return fail(-EOPNOTSUPP,
			    "its " KIND_KEY " is \"%.40s\", which needs a newer libgmm", kind);
	if (!imported && (l->opts.weights || (l->opts.flags & GMM_GRAPH_LOAD_TEST)))
		return fail(-EOPNOTSUPP, "only imported graphs are loaded with weights or a test");
	ret = checkpoint_check_readable(l->file, true) ?: read_json(l, MANIFEST_NAME, &l->manifest);
	return ret ? ret : read_manifest(l, imported);
}

static void release(struct loaded *loaded)
{
	for (size_t i = 0; i < loaded->graphs.count; i++)
		gmm_graph_destroy(loaded->graphs.at[i]);
	for (size_t i = 0; i < loaded->names.count; i++)
		free(loaded->names.at[i]);
	free(loaded->graphs.at);
	free(loaded->names.at);
	free(loaded->indices.at);
	free(loaded);
}

static int load(struct loader *l, struct gmm *gmm, const char *path,
		const struct gmm_graph_load_opts *opts)
{
	int ret = path ? context_check(gmm) : fail(-EINVAL, "the path is NULL");

	if (!ret)
		ret = opts_read(&l->opts, opts);
	if (!ret)
		ret = check_flags(l->opts.flags, GMM_GRAPH_LOAD_ANY_DEVICE | GMM_GRAPH_LOAD_TEST) ?:
			      check_flags(l->opts.reserved, 0);
	if (!ret)
		ret = gmm_checkpoint_open(path, &l->file);
	if (ret)
		return ret;

	l->gmm = gmm;
	l->loaded = calloc(1, sizeof(*l->loaded));
	if (l->loaded)
		l->loaded->gmm = gmm;
	ret = l->loaded ? read_file(l) : no_memory();
	for (size_t i = 0; l->images && i < l->file->entries.count; i++)
		free(l->images[i].bytes);
	free(l->images);
	free(l->modules);
	free(l->kernels);
	estate_put(l->estate);
	arena_put(l->arena);
	json_decref(l->manifest);
	gmm_checkpoint_close(l->file);
	if (ret && l->loaded)
		release(l->loaded);
	return ret ? fail_in(ret, "%s", path) : 0;
}

static void destroy_child(struct context_child *child)
{
	struct loaded *loaded = container_of(child, struct loaded, child);

	context_remove(loaded->gmm, child);
	release(loaded);
}

int gmm_graphs_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		    struct gmm_graphs **out)
{
	struct loader l = {};
	struct loaded *loaded;
	int ret = out ? load(&l, gmm, path, opts) : fail_null();

	if (ret)
		return ret;
	loaded = l.loaded;
	for (size_t i = 0; i < loaded->graphs.count; i++)
		graph_own(loaded->graphs.at[i]);
	loaded->child.destroy = destroy_child;
	context_add(gmm, &loaded->child);
	*out = &loaded->list;
	return 0;
}

void gmm_graphs_release(struct gmm_graphs *graphs)
{
	struct loaded *loaded = graphs ? container_of(graphs, struct loaded, list) : NULL;

	if (loaded && !context_inherited(loaded->gmm))
		destroy_child(&loaded->child);
}

int gmm_graph_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		   struct gmm_graph **out)
{
	struct loader l = { .only_one = true };
	int ret = out ? load(&l, gmm, path, opts) : fail_null();

	if (ret)
		return ret;
	*out = l.loaded->graphs.at[--l.loaded->graphs.count];
	release(l.loaded);
	return 0;
}
