// SPDX-License-Identifier: MIT
/* Checks a conversion's cast, and decides which metadata it writes. */
#include "convert.h"

/* Warns of the tensors that are not cast for @reason. Returns whether any tensor has it. */
static bool warn_exempt(const struct weights *w, uint32_t dtype, uint32_t reason, const char *what)
{
	struct gmm_entry first = {};
	size_t count = 0;
	bool any = false;

	for (size_t i = 0; i < w->plan.count; i++) {
		const struct planned_entry *origin = &w->plan.origins[i];
		uint32_t exemption;

		if (gmm_checkpoint_exemption(w->source, origin->index, &exemption) ||
		    exemption != reason)
			continue;
		any = true;
		if (origin->entry.dtype != dtype && !count++)
			first = origin->entry;
	}
	if (count)
		complain("%s: %s not cast: %zu tensor%s, such as \"%s\"", first.file, what, count,
			 plural(count), first.name);
	return any;
}

/*
 * diffusers loads its own components as float32, and transformers the others as their
 * configurations say. A pipeline runs only if they agree.
 */
static bool is_pipeline_component(const struct weights *w, const struct model *model)
{
	char parent[PATH_MAX];

	return !make_path(parent, "%s/%s..", model->root, w->subdir) &&
	       (find_in(parent, PIPELINE_INDEXES, NULL) ||
		find_in(model->root, PIPELINE_INDEXES, NULL));
}

static int check_cast(struct weights *w, const struct model *model, const struct args *args)
{
	static const char *const keys[] = { "quantization_config", "quantization",
					    "compression_config" };
	bool found = warn_exempt(w, args->dtype, GMM_EXEMPT_QUANTIZED,
				 "quantised weights and their scales are");
	bool declared = false;

	warn_exempt(w, args->dtype, GMM_EXEMPT_STATE, "optimiser and training state is");
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		declared |= config_has_key(model, w, keys[i], '{');
	/* A loader casts the scales to the dtype that the configuration names. */
	if (declared || found)
		w->plan.new_config_dtype = false;
	if (is_pipeline_component(w, model))
		w->plan.new_config_dtype = false;
	declared &= strcmp(w->naming.stem, ADAPTER_STEM) != 0 &&
		    (has_known_stem(&w->naming) || is_dir(args->operands[0]));

	if (declared && !found && !args->keep)
		return complain(
			"%s/%s" CONFIG_NAME ": the model is quantised, in a way whose scales gmm "
			"cannot tell from weights; name them with --keep, or leave out --dtype",
			model->root, w->subdir);
	if ((declared || found) && !torch_name(args->dtype))
		return complain("%s: it is quantised, and its loader would take further 8-bit "
				"tensors for weights with scales; cast to 16 bits or more",
				shown(args->operands[0]));
	return EXIT_SUCCESS;
}

/* The writer regenerates its own keys, and those that record a tie for other readers. */
static bool is_generated(const struct gmm_checkpoint *source, const char *key, const char *value)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	size_t index;

	return !strncmp(key, "gmm.", 4) ||
	       (!gmm_checkpoint_find(source, key, &index) &&
		!gmm_checkpoint_entry(source, index, &entry) && (entry.flags & GMM_ENTRY_TIED) &&
		!strcmp(entry.view_of, value));
}

static void add_index_string(struct plan *plan, const char *key, const json_t *value)
{
	char *text = json_is_string(value) ? strdup(json_string_value(value)) :
					     json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT);

	set_json(plan->index_strings, key, json_string(text));
	free(text);
}

/* A single file has no index, so its header takes the index's metadata. */
static int plan_index(struct weights *w, const struct args *args)
{
	struct plan *plan = &w->plan;
	json_t *metadata, *value;
	const char *key;
	void *next;

	if (index_read_extras(w->index, &plan->index))
		return EXIT_FAILURE;
	plan->index_strings = json_object();
	metadata = json_object_get(plan->index, "metadata");
	/* transformers takes the dtype from here if the configuration has none. */
	if (plan->new_config_dtype && !args->keep && torch_name(args->dtype))
		json_string_set(json_object_get(metadata, "dtype"), torch_name(args->dtype));
	json_object_foreach_safe(metadata, next, key, value)
	{
		if (is_generated(w->source, key,
				 json_is_string(value) ? json_string_value(value) : ""))
			json_object_del(metadata, key);
		else if (!plan->needs_shards && !metadata_value(w->source, key))
			add_index_string(plan, key, value);
	}
	plan->index_text = json_dumps(plan->index, 0);
	return plan->index_text ? EXIT_SUCCESS : out_of_memory();
}

/* With --key, the values that are not under it are left out with the tensors. */
static void plan_metadata(struct plan *plan, const struct gmm_checkpoint *source,
			  const struct args *args)
{
	const char *key, *value, **next;
	size_t count = 0, described = 0, length;
	const char *first_described = NULL;
	json_t *string;

	while (!gmm_checkpoint_metadata(source, count, &key, &value, NULL))
		count++;
	count += json_object_size(plan->index_strings);
	next = plan->metadata = or_exit(calloc(2 * count + 1, sizeof(*plan->metadata)));

	for (size_t i = 0; !gmm_checkpoint_metadata(source, i, &key, &value, &length); i++) {
		const char *name = name_under_key(args, key);

		if (!name || is_generated(source, key, value))
			continue;
		if (strcmp(name, "format") != 0 && !is_generated(source, name, value))
			key = name;
		if (*value == '<' && ends_with(value, ">") && !described++)
			first_described = key;
		if (strlen(value) < length)
			complain("the metadata \"%s\" holds a NUL, and is kept only up to it", key);
		*next++ = key;
		*next++ = value;
	}
	if (described)
		complain("%zu value%s, such as \"%s\", can only be described in the metadata",
			 described, plural(described), first_described);
	if (metadata_value(source, "gmm.metadata_cut"))
		complain("the source has too many values besides tensors, and some are left out");
	json_object_foreach(plan->index_strings, key, string) {
		*next++ = key;
		*next++ = json_string_value(string);
	}
}

int plan_make(struct weights *w, const struct model *model, const struct args *args)
{
	const char *kind = metadata_value(w->source, "gmm.kind");

	if (kind)
		return complain("the source is a %s file; only checkpoints can be converted", kind);
	if (plan_entries(w, args))
		return EXIT_FAILURE;
	if ((args->dtype && check_cast(w, model, args)) || (*w->index && plan_index(w, args)))
		return EXIT_FAILURE;
	plan_metadata(&w->plan, w->source, args);
	return EXIT_SUCCESS;
}

void plan_release(struct plan *plan)
{
	free(plan->entries);
	free(plan->origins);
	free(plan->metadata);
	free(plan->index_text);
	json_decref(plan->index);
	json_decref(plan->index_strings);
}
