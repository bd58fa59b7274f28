// SPDX-License-Identifier: MIT
/* Reads config.json, and refuses the variants of GPT-2 that the kernels do not compute. */
#include <string.h>

#include <jansson.h>

#include "gpt2.h"

#define MAX_SIZE (1 << 24)

static uint32_t read_size(const json_t *root, const char *path, const char *key)
{
	json_int_t size = json_integer_value(json_object_get(root, key));

	if (size < 1 || size > MAX_SIZE)
		die("%s: \"%s\" must be an integer from 1 to %d", path, key, MAX_SIZE);
	return size;
}

/* A setting that is left out has the value that GPT-2 itself has. */
static void require(const json_t *root, const char *path, const char *key, const char *wanted)
{
	const json_t *value = json_object_get(root, key);
	char *found = value ? must(json_dumps(value, JSON_ENCODE_ANY)) : NULL;

	if (found && strcmp(found, wanted) != 0)
		die("%s: this example needs \"%s\" to be %s", path, key, wanted);
	free(found);
}

void config_read(struct config *config, const char *dir)
{
	char *path = text("%s/config.json", dir), safe[256];
	const json_t *epsilon, *inner;
	json_error_t error;
	json_t *root;

	root = json_load_file(path, 0, &error);
	if (!root) {
		gmm_escape(safe, sizeof(safe), error.text);
		die("cannot read %s: %s", path, safe);
	}
	require(root, path, "model_type", "\"gpt2\"");
	require(root, path, "activation_function", "\"gelu_new\"");
	require(root, path, "scale_attn_weights", "true");
	require(root, path, "scale_attn_by_inverse_layer_idx", "false");
	require(root, path, "tie_word_embeddings", "true");

	config->layers = read_size(root, path, "n_layer");
	config->heads = read_size(root, path, "n_head");
	config->width = read_size(root, path, "n_embd");
	config->positions = read_size(root, path, "n_positions");
	config->vocabulary = read_size(root, path, "vocab_size");
	inner = json_object_get(root, "n_inner");
	config->inner = inner && !json_is_null(inner) ? read_size(root, path, "n_inner") :
							4 * config->width;
	if (config->width % (config->heads * TILE) || config->inner % TILE)
		die("%s: this example needs n_embd / n_head and n_inner to be multiples of %d",
		    path, TILE);

	epsilon = json_object_get(root, "layer_norm_epsilon");
	config->epsilon = epsilon ? json_number_value(epsilon) : 1e-5;
	if (config->epsilon <= 0)
		die("%s: \"layer_norm_epsilon\" must be a number above 0", path);

	json_decref(root);
	free(path);
}
