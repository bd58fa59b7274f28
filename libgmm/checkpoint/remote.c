// SPDX-License-Identifier: MIT
/* HTTP cannot list a directory, so the usual names in one are all requested at once. */
#include <stdio.h>
#include <string.h>

#include "checkpoint/file_names.h"
#include "checkpoint/index.h"
#include "checkpoint/remote.h"
#include "core/opts.h"
#include "io/path.h"
#include "io/threads.h"
#include "io/url.h"

#define MAX_PROBES 24
#define MAX_STORE_DEPTH 256

/* A file that may exist. */
struct remote_probe {
	char name[NAME_MAX + 1];
	char *url;
	struct source *source; /* NULL unless it does */
	struct saved_error error;
};

struct remote_search {
	struct remote_probe probes[MAX_PROBES], itself;
	size_t count;
};

bool remote_is_url(const char *path)
{
	return url_is_url(path);
}

static int run_probe(void *probes, size_t index)
{
	struct remote_probe *p = (struct remote_probe *)probes + index;

	error_save(&p->error, p->url ? source_url_open(p->url, &p->source) : no_memory());
	return 0;
}

/* S3 denies a missing object to whoever may not list the bucket. */
static bool is_absent(const struct remote_probe *p)
{
	return p->error.err == -ENOENT || p->error.err == -EACCES;
}

static void add_probe(struct remote_search *search, const char *dir, const char *name)
{
	struct remote_probe *p = &search->probes[search->count++];

	snprintf(p->name, sizeof(p->name), "%s", name);
	p->url = url_join(dir, name);
}

/* In the order of priority that a local directory has. */
static void add_probes(struct remote_search *search, const char *dir, const char *variant)
{
	char name[NAME_MAX + 1];

	for (size_t i = 0; i < MAX_PROBES - 2 && file_names_usual(i, variant, name); i++)
		add_probe(search, dir, name);
	if (variant)
		return;
	add_probe(search, dir, PYTORCH_METADATA_NAME);
	add_probe(search, dir, MANIFEST_NAME);
}

/* Returns 1 if model.safetensors is one of the shards of @index, 0, or a negative errno. */
static int lists_single(const struct remote_probe *index)
{
	json_t *map = NULL, *value;
	struct shard file;
	const char *tensor;
	int ret;

	if (!index->source)
		return is_absent(index) ? 0 : error_restore(&index->error);
	ret = shard_open(&file, source_get(index->source)) ?: index_read(&file, &map);
	shard_close(&file);
	json_object_foreach(map, tensor, value) {
		const char *name = json_string_value(value) ?: "";

		ret |= !strcmp(name, SINGLE_NAME) || !strcmp(name, "./" SINGLE_NAME);
	}
	json_decref(map);
	return ret == -EBADMSG ? 0 : ret;
}

static int prefer_index(struct remote_probe **found)
{
	struct remote_probe *index = *found;
	int ret;

	while (strcmp(index->name, SINGLE_NAME INDEX_SUFFIX) != 0)
		index++;
	ret = lists_single(index);
	if (ret > 0)
		*found = index;
	return ret < 0 ? fail_in(ret, "%s", index->name) : 0;
}

static int search_directory(struct remote_search *search, const char *url, const char *variant,
			    struct remote_probe **found)
{
	struct remote_probe *p = search->probes;
	int ret;

	add_probes(search, url, variant);
	ret = io_run_requests(MAX_PROBES, search->count, run_probe, p);
	if (ret)
		return ret;
	while (p < search->probes + search->count && is_absent(p))
		p++;
	if (p == search->probes + search->count) {
		if (search->probes->error.err == -EACCES)
			return error_restore(&search->probes->error);
		return fail(-ENOENT,
			    "there is no such object, and no %s or other usual name under it; "
			    "name the file or the index",
			    search->probes->name);
	}
	if (!p->source)
		return error_restore(&p->error);
	if (!strcmp(p->name, PYTORCH_METADATA_NAME))
		return fail(-EOPNOTSUPP,
			    "this is PyTorch's own distributed checkpoint; download it, and "
			    "restore it with libgmm.torch.distributed.StorageReader");
	ret = strcmp(p->name, SINGLE_NAME) ? 0 : prefer_index(&p);
	if (!ret)
		*found = p;
	return ret;
}

/* Servers answer for a directory with nothing, with an empty object, or with a page. */
static bool may_be_directory(const struct remote_probe *p)
{
	struct shard file;
	bool may;

	if (!p->source)
		return is_absent(p);
	may = !shard_open(&file, source_get(p->source)) &&
	      (!p->source->size ||
	       (!file.format && checkpoint_text_start(file.magic) < MAGIC_SIZE &&
		file.magic[checkpoint_text_start(file.magic)] == '<'));
	shard_close(&file);
	return may;
}

static bool is_named_like_file(const char *url)
{
	const struct url_parts parts = url_split(url);
	const char *slash = memrchr(parts.path, '/', parts.query - parts.path);
	struct weights_name parsed;
	char name[NAME_MAX + 1];

	if (!slash)
		return false;
	snprintf(name, sizeof(name), "%.*s", (int)(parts.query - slash - 1), slash + 1);
	return file_names_parse(name, NULL, &parsed) || path_has_suffix(name, ".json");
}

/* Leaves *@found as it is if that is the URL itself. */
static int search_url(struct remote_search *search, const char *url, const char *variant,
		      struct remote_probe **found)
{
	const struct url_parts parts = url_split(url);
	struct remote_probe *itself = &search->itself;
	int ret;

	if (variant && is_named_like_file(url))
		return fail(-EINVAL, "a variant needs a directory, and this is a file");
	if (variant || parts.query == parts.path || parts.query[-1] == '/')
		return search_directory(search, url, variant, found);

	itself->url = strdup(url);
	run_probe(itself, 0);
	if (may_be_directory(itself) && (!itself->source || !is_named_like_file(url))) {
		/* A directory of shards may be named like a file. */
		ret = search_directory(search, url, NULL, found);
		if (!ret || (ret != -ENOENT && ret != -EACCES) || !is_named_like_file(url))
			return ret;
	}
	return error_restore(&itself->error);
}

static void release_probe(struct remote_probe *p)
{
	source_close(p->source);
	free(p->url);
}

/* Gives the caller the URL or the source that it finds. Each of the two may be NULL. */
static int find(const char *url, const char *variant, char **found_url, struct source **source)
{
	struct remote_search *search = calloc(1, sizeof(*search));
	struct remote_probe *found;
	int ret;

	if (!search)
		return no_memory();
	found = &search->itself;
	ret = search_url(search, url, variant, &found);
	if (!ret && found_url) {
		*found_url = found->url;
		found->url = NULL;
	}
	if (!ret && source)
		*source = source_get(found->source);
	for (size_t i = 0; i < search->count; i++)
		release_probe(&search->probes[i]);
	release_probe(&search->itself);
	free(search);
	return ret ? fail_in(ret, "%s", url_shown(url)) : 0;
}

int remote_locate(const char *url, const char *variant, char **out)
{
	return find(url, variant, out, NULL);
}

int remote_open(const char *url, struct gmm_checkpoint **out)
{
	struct source *source = NULL;

	return find(url, NULL, NULL, &source) ?: checkpoint_open_source(source, out);
}

int gmm_checkpoint_open_store(const struct gmm_store *theirs, const char *path,
			      struct gmm_checkpoint **out)
{
	struct gmm_store store = {};
	struct source *source;
	int ret = theirs && path && out ? opts_read(&store, theirs) : fail_null();

	if (!ret)
		ret = check_flags(store.flags, GMM_STORE_OWN_THREAD);
	if (ret)
		return ret;
	if (!store.open || !store.read)
		return fail(-EINVAL, "a store needs the callbacks open and read");
	if (store.depth > MAX_STORE_DEPTH)
		return fail(-EINVAL, "a store's depth is at most %d", MAX_STORE_DEPTH);
	ret = source_store_open(&store, path, &source);
	return ret ? fail_in(ret, "%s", url_shown(path)) : checkpoint_open_source(source, out);
}
